"""Sealing and unsealing language models from Hugging Face folders, and refusing what is wrong."""

import json
import os
import stat
from pathlib import Path

import gguf
import gguf_writer
import ml_dtypes
import models
import numpy as np
import pytest
from language import EOS, description, save_tensors, tiny_llama
from product import attempt, cli, refused
from safetensors.numpy import load_file

import cloister

IDS = np.random.default_rng(0).integers(0, 256, (2, 24))
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def logits(source, *flags):
    sealed = cli("seal", source, "-o", "logits.sealed", *flags)["sealed"]
    return cloister.Model(sealed).run({"input_ids": IDS})["logits"]


def language(source, *flags):
    return description(cloister.Model(cli("seal", source, *flags)["sealed"]))


def content(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def change_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_tensors(folder, {name: array for name, array in tensors.items() if array is not None})
    return folder


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("family", "shards"), [("llama", 1), ("qwen2", 3), ("gemma3_text", 2)])
def test_a_folder_comes_back_bit_for_bit_and_only_for_its_owner(family, shards, dtype):
    folder = tiny_llama("m", model_type=family, dtype=dtype, shards=shards, hidden_size=40)
    cli("seal", folder)
    found = cli("unseal", "m.sealed", "-o", "back")
    assert found == {"model": "back", "format": "safetensors", "dequantized": False}
    assert content("back") == content(folder)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in Path("back").iterdir()}
    assert (stat.S_IMODE(Path("back").stat().st_mode), modes) == (0o700, {0o600})
    assert b"im_start" not in Path("m.sealed").read_bytes()


def test_unsealing_overwrites_nothing_and_converts_to_nothing():
    cli("seal", tiny_llama("m"))
    before = content("m")
    for taken in "m", "m.key", "m/config.json":
        refused(2, "would be overwritten", "unseal", "m.sealed", "-o", taken)
    for name in "x.onnx", "x.gguf":
        refused(2, ["not converted", "name a folder"], "unseal", "m.sealed", "-o", name)
    os.mkdir("empty")
    cli("unseal", "m.sealed", "-o", "empty/")
    assert content("empty") == content("m") == before
    sealed = bytearray(Path("m.sealed").read_bytes())
    sealed[len(sealed) // 2] ^= 1
    Path("m.sealed").write_bytes(sealed)
    refused(3, "integrity", "unseal", "m.sealed", "-o", "half")


def test_a_folder_as_people_have_it():
    """Dots in its name, links as in the hub's cache, and a config from a Windows editor."""
    expected, folder = logits(tiny_llama("blobs")), Path("Tiny-1.7B")
    folder.mkdir()
    for path in Path("blobs").iterdir():
        (folder / path.name).symlink_to(Path("..") / path)
    config = json.dumps(json.loads(Path("blobs/config.json").read_text()), indent=2)
    Path("blobs/config.json").write_text(config, "utf-8-sig", newline="\r\n")
    assert cli("seal", "Tiny-1.7B/")["sealed"] == "Tiny-1.7B.sealed"
    assert cli("seal", ".", cwd=folder)["key"] == str(Path("Tiny-1.7B.key").resolve())
    assert (
        cli("plan", "Tiny-1.7B/")["model"]
        == cli("plan", "Tiny-1.7B.sealed")["model"]
        == folder.name
    )
    assert (logits(folder) == expected).all()
    refused(2, "cloister seal", "run", folder, "--prompt", "hello")


def test_tied_weights_are_stored_once():
    folder = tiny_llama("m")
    table, expected = load_file(folder / "model.safetensors")[TABLE], logits(folder)
    size = cli("seal", folder)["weight_bytes"]
    assert cli("seal", tiny_llama("two", tie_word_embeddings=False))["weight_bytes"] > size
    for number, changes in enumerate([{HEAD: table}, {TABLE: None}]):
        assert cli("seal", change_tensors(folder, changes))["weight_bytes"] == size
        assert (logits(folder) == expected).all()
        cli("unseal", "m.sealed", "-o", f"back{number}")
        assert content(f"back{number}") == content(folder)
    refused(2, [HEAD, "tie_word_embeddings"], "seal", change_tensors(folder, {TABLE: table + 1}))


def test_newer_configs_name_rope_in_another_way():
    scaling = {"rope_type": "linear", "factor": 4.0}
    older = logits(tiny_llama("a", rope_theta=500.0, rope_scaling=scaling))
    newer = tiny_llama("b", rope_theta=None, rope_parameters={**scaling, "rope_theta": 500.0})
    assert (logits(newer) == older).all() and (logits(tiny_llama("c")) != older).any()
    gemma = {"model_type": "gemma3_text", "sliding_window": 5, "sliding_window_pattern": 2}
    older = tiny_llama(
        "d", **gemma, rope_theta=500.0, rope_scaling=scaling, rope_local_base_freq=20
    )
    layers = {
        "full_attention": {**scaling, "rope_theta": 500},
        "sliding_attention": {"rope_theta": 20},
    }
    assert (logits(tiny_llama("e", **gemma, rope_parameters=layers)) == logits(older)).all()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"temperature": 0, "top_k": 0}),
        ({"do_sample": False, "temperature": 0.5, "top_p": 0.5}, {"temperature": 0, "top_p": 0.5}),
        ({"do_sample": True, "num_beams": 1}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "temperature": 0.5, "top_k": 20}, {"temperature": 0.5, "top_k": 20}),
        ({"repetition_penalty": 1.25}, {"repetition_penalty": 1.25}),
    ],
)
def test_generation_defaults(given, expected):
    folder = tiny_llama("m")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 9999], **given}))
    found = language(folder)
    assert expected.items() <= found["sampling"].items()
    assert sorted(found["eos_tokens"]) == [0, EOS]


def test_the_context_and_the_padding():
    found = language(folder := tiny_llama("m"))
    assert (found["context"], found["padding"]) == (2048, 16)
    found = language(folder, "--context=8", "--pad-tokens=4")
    assert (found["context"], found["padding"]) == (8, 4)
    refused(2, "from 2 to 2048", "seal", folder, "--context=2049")
    refused(2, "from 1 to 4096", "seal", folder, "--pad-tokens=5000")
    refused(2, "--context", "seal", folder, "--dim=length=8")
    yarn = change_config(folder, rope_scaling={"rope_type": "yarn", "factor": 4})
    assert language(yarn, "--context=8192")["context"] == 8192
    dynamic = change_config(folder, rope_scaling={"rope_type": "dynamic", "factor": 4})
    refused(2, "from 2 to 2048", "seal", dynamic, "--context=8192")
    refused(2, "only for a language model", "seal", models.small("m.onnx"), "--context=8")


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_quantizing_rounds_as_the_gguf_package_does(kind):
    folder = tiny_llama("m", tie_word_embeddings=False)
    cli("seal", folder, "--quantize", kind.lower())
    done = attempt("unseal", "m.sealed", "-o", "back")
    assert "dequantized" in done.stderr
    found = load_file("back/model.safetensors")
    for name, array in load_file(folder / "model.safetensors").items():
        own = gguf_writer.Type["F32" if array.ndim == 1 else "Q8_0" if name == HEAD else kind]
        assert (found[name] == gguf.dequantize(gguf.quantize(array, own), own)).all(), name


def test_q4_k_gives_each_matrix_its_bits_and_falls_back_where_rows_are_short():
    folder = tiny_llama("m", hidden_size=256, intermediate_size=96, head_dim=10)
    tensors = load_file(folder / "model.safetensors")
    tensors[TABLE][:3] = np.float32([[0], [1e-38], [0.25]])
    up = tensors["model.layers.0.mlp.up_proj.weight"]
    up[:4] = np.float32([[0], [1e-38], [0.25], [-0.25]])
    cli("seal", change_tensors(folder, tensors), "--quantize=q4_k")
    cli("unseal", "m.sealed", "-o", "back")
    found = load_file("back/model.safetensors")
    # The relative error on Gaussian weights. llama.cpp's Q4_K has 0.0716, and its Q6_K 0.0178.
    for name, least, most in [
        (TABLE, 0.012, 0.0185),
        ("model.layers.0.self_attn.q_proj.weight", 0.06, 0.073),
        ("model.layers.0.self_attn.v_proj.weight", 0.06, 0.073),
        ("model.layers.1.self_attn.v_proj.weight", 0.015, 0.0185),
        ("model.layers.0.mlp.up_proj.weight", 0.05, 0.073),
        ("model.layers.0.mlp.down_proj.weight", 0.04, 0.045),
        ("model.layers.1.mlp.down_proj.weight", 0.004, 0.006),
        ("model.layers.0.self_attn.o_proj.weight", 0, 0),
    ]:
        error = np.linalg.norm(found[name] - tensors[name]) / np.linalg.norm(tensors[name])
        assert least <= error <= most, name
    up[5, 5] = np.nan
    refused(2, ["up_proj", "NaN"], "seal", change_tensors(folder, tensors), "--quantize=q4_k")


@pytest.mark.parametrize(
    ("changes", "causes"),
    [
        ({"model_type": "mixtral"}, ["mixtral", "Llama, Mistral, Qwen2, Qwen3, Gemma 3"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, "--task text-classification"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "attn_factor": 0.9}}, "attn_factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "above zero"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"quantization_config": {"quant_method": "gptq"}}, ["gptq", "--quantize"]),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"num_beams": 4}, "num_beams"),
        ({"do_sample": True, "top_p": 7}, "top_p is 7"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
        ({"num_hidden_layers": 3}, ["model.layers.2.", "missing"]),
        ({"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"intermediate_size": 100}, ["[96, 64]", "[100, 64]"]),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"tie_word_embeddings": False}, HEAD),
    ],
)
def test_a_setting_that_would_change_the_answer_is_refused_by_name(changes, causes):
    refused(2, causes, "seal", change_config(tiny_llama("m"), **changes))


def test_damaged_and_incomplete_folders():
    folder = tiny_llama("m", shards=2)
    shard, index = (
        folder / "model-00002-of-00002.safetensors",
        folder / "model.safetensors.index.json",
    )
    whole = shard.read_bytes()
    refused(2, "cloister seal m", "seal", shard)
    for damaged, cause in [
        (whole[:-1], "download the file again"),
        (whole[:100], "ends in its header"),
        (b"", "ends in its header"),
        (whole.replace(b'"F32"', b'"I32"'), "I32"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        shard.write_bytes(damaged)
        refused(2, [shard.name, cause], "seal", folder)
    shard.unlink()
    refused(2, shard.name, "seal", folder)
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    refused(2, "in the same folder", "seal", folder)
    index.unlink()
    refused(2, "save_pretrained", "seal", folder)
    (folder / "config.json").write_text("{")
    refused(2, ["config.json", "JSON"], "seal", folder)
    (tiny_llama("n") / "tokenizer.json").unlink()
    refused(2, "tokenizer.json", "seal", "n")
    os.mkdir("empty")
    refused(2, "without config.json", "seal", "empty")


def test_a_language_model_is_trained_only_on_text():
    np.savez("d.npz", x=models.noise(4, 3), y=np.arange(4))
    cli("data", "seal", "d.npz")
    cli("seal", folder := tiny_llama("m"))
    for model in folder, "m.sealed", gguf_writer.convert(folder, "m.gguf"):
        flags = "--data=d.sealed", "--state=s", "--output=t.sealed"
        refused(2, "texts or chats", "train", "--model", model, *flags)
