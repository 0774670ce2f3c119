"""Every family of language models against `transformers`, from a folder and from GGUF."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf_writer import convert
from language import tiny_llama
from product import cli

import cloister

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(0, 256, (2, 80))
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 32.0, **ORIGINAL}
GEMMA = {
    "model_type": "gemma3_text",
    "sliding_window": 7,
    "head_dim": 24,
    "query_pre_attn_scalar": 24,
}
# The cases that GGUF can express too.
BOTH = {
    "llama": {},
    "biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    "llama3": {"rope_scaling": {**LLAMA3, **ORIGINAL}},
    "yarn": {"rope_scaling": YARN},
    "mistral": {"model_type": "mistral", "sliding_window": 7, "head_dim": 24},
    "qwen2": {"model_type": "qwen2", "num_key_value_heads": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "rope_scaling": YARN},
    "gemma3": {
        **GEMMA,
        "num_hidden_layers": 7,
        "rope_theta": 1e6,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}
FOLDERS = {
    "yarn-betas": {"rope_scaling": {**YARN, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}},
    "yarn-mscale": {"rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}},
    "yarn-attention": {"rope_scaling": {**YARN, "attention_factor": 0.8}},
    "older-type": {"rope_scaling": {"type": "linear", "factor": 2.0}, "hidden_act": "gelu"},
    "no-window": {"model_type": "mistral", "sliding_window": None, "num_key_value_heads": 4},
    "qwen2-unused-window": {"model_type": "qwen2", "sliding_window": 7, "max_window_layers": 0},
    "qwen2-window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 1,
    },
    "qwen3-biases": {"model_type": "qwen3", "attention_bias": True},
    "gemma3-layer-types": {
        **GEMMA,
        "layer_types": ["full_attention", "sliding_attention"],
        "query_pre_attn_scalar": 7,
        "rope_local_base_freq": 50.0,
    },
}
TEXTS = [
    "Hello, world!  It's 2024-12-31;\tpi is 3.14159.\r\n\n  def f(x):\n    return x",
    "Größe, naïve, Привет, γειά, שלום, مرحبا, नमस्ते, สวัสดี, 你好, こんにちは, 안녕 🦙👩‍💻",
]


def reference(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def judge(model, ids=IDS):
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor(ids)).logits.numpy()


def check(source, expected, ids=IDS):
    model = cloister.Model(cli("seal", source, "-o", "m.sealed")["sealed"])
    found = model.run({"input_ids": ids})["logits"]
    # The cache of keys and values is float16.
    assert np.abs(found - expected).max() < 2e-3 * np.abs(expected).max()
    return model


@pytest.mark.parametrize("name", [*BOTH, *FOLDERS])
def test_logits(name):
    folder = tiny_llama("m", **(BOTH | FOLDERS)[name])
    model, tensors = reference(folder), {}
    check(folder, expected := judge(model))
    if name == "llama3":
        unscaled = 1e4 ** -np.linspace(0, 1, 8, endpoint=False)
        tensors["rope_freqs.weight"] = unscaled / model.model.rotary_emb.inv_freq.numpy()
    if name in BOTH:
        check(convert(folder, "m.gguf", tensors=tensors), expected)


def test_transformers_loads_what_was_quantized_and_unsealed():
    import torch

    source = tiny_llama("source", model_type="qwen3", hidden_size=256, intermediate_size=256)
    model = reference(source).to(torch.bfloat16)
    model.save_pretrained("m", max_shard_size="500KB")
    shutil.copy(source / "tokenizer.json", "m")
    assert len(list(Path("m").glob("*.safetensors"))) > 1
    check("m", judge(reference("m")))
    cli("seal", "m", "--quantize=q4_k")
    assert cli("unseal", "m.sealed", "-o", "back")["dequantized"]
    expected = judge(reference("back"))
    found = cloister.Model("m.sealed").run({"input_ids": IDS})["logits"]
    assert np.linalg.norm(found - expected) < 0.04 * np.linalg.norm(expected)


def test_the_text_model_of_a_multimodal_gemma():
    import transformers

    source = tiny_llama("source", **GEMMA, sliding_window_pattern=2)
    text = json.loads((source / "config.json").read_text())
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision = {**sizes, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text, vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(reference(source).model.state_dict())
    model.save_pretrained("m")
    shutil.copy(source / "tokenizer.json", "m")
    check("m", expected := judge(model))
    cli("unseal", "m.sealed", "-o", "back")
    np.testing.assert_allclose(judge(reference("back")), expected, atol=1e-4)


def test_smollm2s_logits_and_greedy_tokens(smollm):
    import torch
    import transformers

    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer, theirs = transformers.AutoTokenizer.from_pretrained(smollm), reference(smollm)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    ids = theirs.generate(torch.tensor([prompt]), max_new_tokens=32).numpy()
    model = check(smollm, judge(theirs, ids), ids)
    assert [token.id for token in model.generate(chat, max_tokens=32)] == list(
        ids[0, len(prompt) :]
    )


def test_smollm2s_token_numbers_from_gguf(smollm):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    folder = tiny_llama("m", vocab_size=len(tokenizer))
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(smollm / "tokenizer_config.json", folder)
    model = cloister.Model(
        cloister.seal(convert(folder, "m.gguf", keys={"tokenizer.ggml.pre": "smollm"}))
    )
    for text in TEXTS:
        chat = [{"role": "user", "content": text}]
        expected = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=False
        )
        assert (model.tokenize(text), model.tokenize(chat)) == (tokenizer.encode(text), expected)
