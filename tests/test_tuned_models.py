"""Models that were fine-tuned on text: serving them, and unsealing them or their adapters."""

import json
from pathlib import Path

import gguf
import gguf_writer
import numpy as np
import pytest
from encoders import tiny_encoder, wordpiece
from gguf import GGMLQuantizationType as Type
from language import tiny_llama
from product import attempt, cli, refused
from safetensors.numpy import load_file
from texts import REVIEWS, chat, seal_texts

import cloister

CHATS = [chat("hello", "the cat is in the world"), chat("what name", "it is you")]
IDS = {"input_ids": np.array([[5, 270, 300, 41, 9, 280]])}
TEXT = {"input_ids": np.array([[2, 9, 10, 6, 8, 3]]), "attention_mask": np.ones((1, 6), np.int64)}
# The queries' and keys' biases are reordered in GGUF, as their rows are.
LLAMA = {"attention_bias": True}
GEMMA = {"model_type": "gemma3_text"}


def tune(model, records, *flags, output="t.sealed", steps=3):
    seal_texts(records, model)
    line = "--data=d.sealed", f"--state={output}.state", f"--steps={steps}", "--batch=2", "--lr=0.01"
    done = attempt("train", "--model", model, *line, "-o", output, *flags)
    assert done.returncode == 0, done.stderr
    return output


def logits(model, inputs=IDS):
    sealed = model if str(model).endswith(".sealed") else cloister.seal(model, "again.sealed")
    return cloister.Model(sealed).run(inputs)["logits"]


def check_learned(found, tuned, start, tolerance=1e-4):
    """`found` has the tuned model's logits, which are far from the start's."""
    assert np.abs(tuned - start).max() > 100 * tolerance
    np.testing.assert_allclose(found, tuned, atol=tolerance)


def in_pytorch(model, inputs=IDS):
    import torch

    with torch.no_grad():
        return model.eval()(
            **{name: torch.tensor(it) for name, it in inputs.items()}
        ).logits.numpy()


@pytest.mark.parametrize(
    "config",
    [LLAMA, GEMMA | {"dtype": np.float16}, {"tie_word_embeddings": False, "shards": 2}],
    ids=["llama", "gemma", "shards"],
)
def test_a_folder_gets_every_trained_value(config):
    tune(tiny_llama("m", **config), CHATS)
    assert "--adapter" not in attempt("unseal", "t.sealed", "-o", "back").stderr
    check_learned(logits("back"), logits("t.sealed"), logits("m"))
    assert {it.name for it in Path("back").iterdir()} == {it.name for it in Path("m").iterdir()}
    for file in Path("m").glob("*.safetensors"):
        old, new = load_file(file), load_file("back" / file.relative_to("m"))
        assert old.keys() == new.keys() and all((old[it] != new[it]).any() for it in old)
    refused(2, "not trained with --lora", "unseal", "t.sealed", "--adapter", "-o", "adapter")


def test_lora_leaves_the_rest_of_a_folder_as_it_was():
    tune(tiny_llama("m", **GEMMA, dtype=np.float16, torch_dtype="float16"), CHATS, "--lora=2")
    assert "--adapter" in attempt("unseal", "t.sealed", "-o", "back").stderr
    old, new = load_file("m/model.safetensors"), load_file("back/model.safetensors")
    changed = {name for name in old if old[name].tobytes() != new[name].tobytes()}
    assert changed == {name for name in old if name.endswith("_proj.weight")}
    assert json.loads(Path("back/config.json").read_text())["torch_dtype"] == "float32"


@pytest.mark.parametrize("flags", [[], ["--lora=2"]], ids=["full", "lora"])
def test_a_gguf_file_gets_new_types_and_offsets(flags):
    tune(gguf_writer.convert(tiny_llama("m", **LLAMA), "m.gguf", Type.Q8_0), CHATS, *flags)
    cloister.unseal("t.sealed", "back.gguf")
    check_learned(logits("back.gguf"), logits("t.sealed"), logits("m.gguf"))
    old, new = gguf.GGUFReader("m.gguf"), gguf.GGUFReader("back.gguf")
    assert old.fields.keys() == new.fields.keys()
    types = {tensor.name: tensor.tensor_type for tensor in new.tensors}
    assert (types["blk.1.attn_q.weight"], types["blk.1.attn_q.bias"]) == (Type.F16, Type.F32)
    assert not flags or types["token_embd.weight"] == Type.Q8_0


def test_a_second_run_replaces_the_adapter():
    cloister.seal(tiny_llama("m"))
    tune(tune("m.sealed", CHATS, "--lora=2"), CHATS, "--lora=4", output="u.sealed")
    folder = cloister.unseal("u.sealed", "adapter", adapter=True)
    assert json.loads((folder / "adapter_config.json").read_text())["r"] == 4
    assert all(it.stat().st_mode & 0o077 == 0 for it in [folder, *folder.iterdir()])
    tune("u.sealed", CHATS, output="v.sealed")
    refused(2, "no adapter", "unseal", "v.sealed", "--adapter", "-o", "stale")


def test_a_new_head_takes_the_datas_classes():
    seal_texts(REVIEWS[:1], tiny_encoder("m", "abc"), output="v.sealed")
    tune("m", REVIEWS, "--new-head", "--validation=v.sealed", steps=40)
    model = cloister.Model("t.sealed")
    assert model.metadata.outputs[0].shape[1] == 2
    found = model.classify([review["text"] for review in REVIEWS])
    assert [classes[0].label for classes in found] == [review["label"] for review in REVIEWS]


def test_a_new_head_for_quantities_gives_them_as_they_are():
    records = [{"text": "the cat", "text_pair": "a dog", "label": 3.5}]
    tune(tiny_encoder("m", "abc"), records, "--new-head", steps=150)
    [ranked] = cloister.Model("t.sealed").rank("the cat", ["a dog"])
    assert ranked.score == pytest.approx(3.5, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["folder", "gguf"])
@pytest.mark.parametrize("config", [LLAMA, GEMMA], ids=["llama", "gemma"])
def test_peft_and_transformers_load_a_language_model(config, source):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    folder = tiny_llama("m", **config, **({"query_pre_attn_scalar": 16} if config is GEMMA else {}))
    start = folder if source == "folder" else gguf_writer.convert(folder, "m.gguf")
    tuned = logits(tune(start, CHATS, "--lora=2", "--lora-alpha=6"))
    assert cli("unseal", "t.sealed", "--adapter", "-o", "adapter")["format"] == "peft"
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), "adapter")
    check_learned(in_pytorch(adapted), tuned, logits(start), 2e-3)
    if source == "folder":
        back = cloister.unseal(tune(start, CHATS, output="full.sealed"), "back")
        found = in_pytorch(AutoModelForCausalLM.from_pretrained(back))
        check_learned(found, logits("full.sealed"), logits(start), 2e-3)


def exported(family, folder="m", is_pretrained=True, **options):
    """A tiny classifier of three classes, with its weights for transformers and in ONNX."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 24}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=wordpiece().get_vocab_size(), num_labels=3, pad_token_id=0, **sizes
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for name, parameter in model.named_parameters() if is_pretrained else ():
        # A head is not pretrained, so its biases are still zero.
        if not ("classifier" in name and name.endswith("bias")):
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    wordpiece().save(f"{folder}/tokenizer.json")
    example = tuple(torch.tensor(it).repeat(2, 1) for it in TEXT.values())
    axes = {name: {0: "batch", 1: "length"} for name in TEXT}
    options |= {"dynamic_shapes" if options["dynamo"] else "dynamic_axes": axes}
    names = {"input_names": [*TEXT], "output_names": ["logits"]}
    torch.onnx.export(model, example, f"{folder}/model.onnx", **names, **options)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, options",
    [
        ("distilbert", {"dynamo": False}),
        ("distilbert", {"dynamo": True}),
        ("bert", {"dynamo": False, "do_constant_folding": False}),
        ("roberta", {"dynamo": False, "opset_version": 14}),
    ],
)
def test_peft_loads_an_encoders_adapter_with_its_new_head(family, options):
    from peft import PeftModel
    from transformers import AutoModelForSequenceClassification

    tune(exported(family, **options), REVIEWS, "--lora=2", "--new-head")
    assert cloister.Model("t.sealed").classify("the cat")[0][0].label in ("good", "bad")
    cloister.unseal("t.sealed", "adapter", adapter=True)
    base = AutoModelForSequenceClassification.from_pretrained(
        "m", num_labels=2, ignore_mismatched_sizes=True
    )
    adapted = PeftModel.from_pretrained(base, "adapter")
    found = in_pytorch(adapted, TEXT)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    check_learned(found, logits("t.sealed", TEXT), in_pytorch(adapted, TEXT), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dynamo": False, "opset_version": 14}, {"dynamo": True}])
def test_parameters_that_an_exporter_stores_once_are_trained_apart(options):
    import onnx

    tune(exported("distilbert", is_pretrained=False, **options), REVIEWS)
    found = onnx.load(cloister.unseal("t.sealed", "t.onnx")).graph.initializer
    vectors = [onnx.numpy_helper.to_array(it) for it in found if list(it.dims) == [16]]
    # Five normalisations have a scale and a shift, and eleven linear layers have such a bias. The
    # dynamo exporter drops the one in the head.
    assert len(vectors) == 21 - options["dynamo"]
    assert len({it.tobytes() for it in vectors if abs(it.mean() - 1) < 0.1}) == 5


@pytest.mark.slow
def test_an_adapter_needs_the_modules_names():
    # Equal biases are stored once, under the name of one of them.
    tune(exported("distilbert", is_pretrained=False, dynamo=True), REVIEWS, "--lora=2")
    refused(2, "dynamo=False", "unseal", "t.sealed", "--adapter", "-o", "adapter")
