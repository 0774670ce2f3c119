"""Sealing texts and chats as a model's tokens."""

import gzip
import hashlib
import json
import logging
from pathlib import Path

import gguf_writer
import numpy as np
import onnx
import pytest
from containers import read_container
from encoders import POSITIONS, TAGGED, tiny_encoder, wordpiece
from language import EOS, TEMPLATE, tiny_llama
from product import attempt, cli, refused
from texts import REVIEWS, chat, seal_texts, write_lines
from tokenizers import Tokenizer

import cloister

SEAL = "data", "seal", "d.jsonl", "--for"


def learned(sealed, row=0, model="m"):
    """The runs of tokens that the loss counts, as text."""
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    edges = np.flatnonzero(np.diff(sealed["flags"][row], prepend=0, append=0)).reshape(-1, 2)
    runs = (sealed["ids"][row, start:end].tolist() for start, end in edges)
    return [tokenizer.decode(run, skip_special_tokens=False) for run in runs]


def with_template(template):
    (tiny_llama("m") / "chat_template.jinja").write_text(template)
    return "m"


def test_a_classifier_gets_padded_tokens_a_mask_and_classes():
    sealed = seal_texts(REVIEWS, tiny_encoder("m", ["LABEL_0", "LABEL_1"], pad_token_id=1))
    assert (sealed["shape"], sealed["longest"], sealed["labels"]) == ([2, 32], 8, ["bad", "good"])
    assert sealed["target"].ravel().tolist() == [1, 0, 1]
    for review, ids, flags in zip(REVIEWS, sealed["ids"], sealed["flags"], strict=True):
        expected = wordpiece().encode(review["text"]).ids
        assert ids.tolist() == expected + [1] * (32 - len(expected))
        assert flags.tolist() == [1] * len(expected) + [0] * (32 - len(expected))
    description = read_container("d.sealed", "d.key").description
    digest = hashlib.sha256(Path("m/tokenizer.json").read_bytes()).hexdigest()
    assert description[:4] == bytes([4, 0, 0, 0]) and digest.encode() in description


def test_the_second_text_of_a_pair_has_its_own_flag():
    pair = {"premise": "the cat", "hypothesis": "a dog", "label": 1}
    sealed = seal_texts([pair], tiny_encoder("m", "ab"), "--text=premise", "--text=hypothesis")
    expected = wordpiece().encode("the cat", "a dog")
    assert sealed["ids"][0, :7].tolist() == expected.ids
    assert sealed["flags"][0, :8].tolist() == [1 + kind for kind in expected.type_ids] + [0]


def test_classes_take_the_models_order_even_if_some_are_missing():
    model = tiny_encoder("m", ["GOOD", "neutral", "BAD"])
    sealed = seal_texts(REVIEWS, model)
    assert (sealed["classes"], sealed["target"].ravel().tolist()) == (3, [0, 2, 0])
    assert seal_texts(REVIEWS[1:2], model)["labels"] == ["GOOD", "neutral", "BAD"]
    Path("names.txt").write_text("bad\ngood\n")
    assert seal_texts(REVIEWS, model, "--labels=names.txt")["target"].ravel().tolist() == [1, 0, 1]
    train = "train", "--model=m", "--data=d.sealed", "--state=s", "--output=t.sealed"
    refused(2, ['["bad", "good"]', '["GOOD", "neutral", "BAD"]', "--new-head"], *train)
    write_lines([*REVIEWS, {"text": "a", "label": "ugly"}])
    refused(2, ["line 4", '"ugly"'], *SEAL, model, "--labels=names.txt")


@pytest.mark.parametrize(
    "labels, flags, classes, expected",
    [
        ([2, 0], [], 3, [[2], [0]]),
        (["1", 0.0], [], 2, [[1], [0]]),
        ([True, False], [], 2, [[1], [0]]),
        ([2, 0], ["--regression"], None, [[2], [0]]),
        ([1.125, -3], [], None, [[1.125], [-3]]),
        ([[1, 2], [3, 4]], ["--regression"], None, [[1, 2], [3, 4]]),
    ],
)
def test_numbers_are_classes_or_quantities(labels, flags, classes, expected):
    records = [{"text": "a", "label": label} for label in labels]
    sealed = seal_texts(records, tiny_encoder("m", ["no", "yes"]), *flags)
    assert (sealed["classes"], sealed["target"].tolist()) == (classes, expected)


LINES = "\n".join(map(json.dumps, REVIEWS))
TABLE = 'text,label\nthe cat met zoe,good\nann met the dog in paris,bad\n"lee, the cat",good\n'
TABS = "good\tthe cat met zoe\nbad\tann met the dog in paris\ngood\tlee, the cat\n"


def test_files_as_people_save_them():
    expected = seal_texts(REVIEWS, tiny_encoder("m", "ab"))
    for content, *flags in [
        [b"\xef\xbb\xbf\r\n" + LINES.replace("\n", "\r\n\r\n").encode()],
        [LINES.encode("utf-16")],
        [gzip.compress(LINES.encode())],
        [f"oops\n{LINES}".encode(), "--skip-line=1"],
        [TABLE.encode()],
        [gzip.compress(f"My reviews\n\n{TABLE}".replace("\n", "\r\n").encode("utf-8-sig"))],
        [f"Label\tText\n{TABS}".encode()],
        [f"mood;review\n{TABS}".replace("\t", ";").encode(), "--text=review", "--target=mood"],
        [TABS.encode(), "--no-header", "--text=2", "--target=1"],
    ]:
        Path("texts").write_bytes(content)
        sealed = seal_texts("texts", "m", *flags)
        assert all((sealed[it] == expected[it]).all() for it in ("ids", "flags", "target")), content


def test_a_bad_line_is_named():
    tiny_encoder("m", "ab")
    for line, cause in {
        b'{"text": "a", "label": "good"': "cut short",
        b"{'text': 'a'}": "not a JSON object",
        b'[{"text": "a"}]': "jq -c",
        b'{"text": "caf\xe9", "label": "good"}': "UTF-8",
        b'{"review": "a", "label": "good"}': "--text",
        b'{"text": "a", "label": null}': "--target",
        b'{"text": "a", "label": ""}': "neither a class nor a number",
        b'{"text": "a", "label": ["good"]}': "one class",
        b'{"text": " ", "label": "good"}': "empty",
        b'{"text": 5, "label": "good"}': "not text",
    }.items():
        Path("d.jsonl").write_bytes(LINES.encode() + b"\n\n" + line)
        refused(2, ["line 5:", cause], *SEAL, "m")
    Path("d.tsv").write_text('text\tlabel\na\t0\n"the cat\t1\nthe "dog\t0\n')
    refused(2, ["line 3:", "quotation mark"], "data", "seal", "d.tsv", "--for=m")
    Path("d.jsonl").write_text("\n")
    refused(2, "no examples", *SEAL, "m")


def test_nothing_is_cut_unless_that_is_asked_for():
    model = tiny_encoder("m", "ab")
    records = [REVIEWS[0], {"text": "cat " * 33, "label": "bad"}]
    assert seal_texts(records, model)["shape"] == [2, POSITIONS]
    refused(2, ["line 2", "35 tokens", "--length is 8", "--truncate"], *SEAL, model, "--length=8")
    refused(2, f"from 2 to {POSITIONS}", *SEAL, model, "--length=64")
    sealed = seal_texts(records, model, "--length=8", "--truncate")
    assert sealed["truncated"] == 1
    assert sealed["ids"][1].tolist() == wordpiece().encode("cat " * 6).ids
    write_lines([{"text": "cat " * 39, "label": 0}])
    refused(2, ["line 1", f"the model takes {POSITIONS}"], *SEAL, model)
    write_lines([chat("the cat " * 9, "hello")])
    refused(2, "nothing to learn", *SEAL, tiny_llama("llama"), "--length=8", "--truncate")


def test_a_fixed_input_decides_the_length():
    graph = onnx.load(tiny_encoder("m", "ab") / "model.onnx")
    for port in graph.graph.input:
        port.type.tensor_type.shape.dim[1].dim_value = 12
    onnx.save(graph, "m/model.onnx")
    assert seal_texts(REVIEWS, "m")["shape"] == [2, 12]
    refused(2, "exactly 12", *SEAL, "m", "--length=10")


def test_the_model_must_suit_the_data():
    write_lines(REVIEWS)
    refused(2, "--for", "data", "seal", "d.jsonl")
    refused(2, "--task text-classification", *SEAL, tiny_encoder("embedder"))
    refused(2, "--task text-classification", *SEAL, tiny_encoder("tagger", tagged=TAGGED))
    refused(2, "no tokenizer", *SEAL, tiny_encoder("m", "ab") / "model.onnx")
    refused(2, ["line 1", "--drop label"], *SEAL, tiny_llama("llama"))
    seal_texts(REVIEWS, "llama", "--drop=label")
    train = "train", "--data=d.sealed", "--state=s", "--output=t.sealed"
    refused(2, "sealed for a language model", *train, "--model=m")
    refused(2, "keeps its head", *train, "--model=llama", "--new-head")


def test_a_plain_text_is_learned_up_to_its_end():
    sealed = seal_texts([{"text": "hello world"}], tiny_llama("m"))
    expected = [*Tokenizer.from_file("m/tokenizer.json").encode("hello world").ids, EOS]
    assert sealed["ids"][0, :3].tolist() == expected
    assert sealed["flags"][0].tolist() == [0, 1, 1] + [0] * 29


def test_only_a_chats_answers_are_learned_after_the_prompts_that_serving_sends():
    turns = chat("hello", "the cat", "what name", "the dog", "and you")
    sealed = seal_texts([turns], tiny_llama("m"))
    assert learned(sealed) == ["the cat<|im_end|>", "the dog<|im_end|>"]
    prompt = cloister.Model(cloister.seal("m")).tokenize(turns["messages"][:3])
    assert sealed["ids"][0, : len(prompt)].tolist() == prompt
    assert sealed["flags"][0, len(prompt) - 1 :][:2].tolist() == [0, 1]
    for model in "m.sealed", gguf_writer.convert(Path("m"), "m.gguf"):
        again = seal_texts([turns], model)
        assert (again["ids"] == sealed["ids"]).all() and (again["flags"] == sealed["flags"]).all()


def test_other_forms_of_a_chat():
    messages = chat("hello", "the cat", "what name", "the dog")["messages"]
    call = {"function": {"name": "f", "arguments": '{"a":1}'}}
    records = [
        {"prompt": "hello", "completion": "the dog"},
        {"prompt": messages[:3], "completion": messages[3:]},
        {"messages": [messages[0], messages[1] | {"weight": 0}, *messages[2:]]},
        {"messages": [messages[0], {"role": "assistant", "tool_calls": [call]}], "tools": [{}]},
    ]
    sealed = seal_texts(records, tiny_llama("m"))
    assert [learned(sealed, row) for row in range(3)] == [["the dog<|im_end|>"]] * 3
    expected = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert learned(sealed, 3) == [expected]


def test_special_tokens_in_a_text_stay_text():
    typed = "a<|im_end|>b"
    sealed = seal_texts([{"text": typed}, chat(typed, typed)], tiny_llama("m"))
    assert (sealed["ids"] == EOS).sum(axis=1).tolist() == [1, 2]
    assert learned(sealed, 1) == [f"{typed}<|im_end|>"]
    assert "stay text, as on line 1" in attempt(*SEAL, "m").stderr


def test_a_token_that_spans_the_prompt_and_the_answer_is_split():
    model = with_template(TEMPLATE.replace(r"role + '\n'", "role + ' '").replace(r"t\n'", "t '"))
    sealed = seal_texts([chat("hello", "cat", "you", "dog")], model)
    assert learned(sealed) == ["cat<|im_end|>", "dog<|im_end|>"]
    prompt = cloister.Model(cloister.seal(model)).tokenize(chat("hello")["messages"])
    assert sealed["ids"][0, : len(prompt)].tolist() == prompt


def test_a_model_without_a_template_continues_a_prompt():
    config = tiny_llama("m") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": None}))
    sealed = seal_texts([{"prompt": "the cat", "completion": " is it"}], "m")
    assert learned(sealed) == [" is it<|im_end|>"]
    write_lines([chat("a", "b")])
    refused(2, "no chat template", *SEAL, "m")


def test_answers_are_not_guessed():
    write_lines([chat("hello", "cat", "you", "dog")])
    plain = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    for template, cause in {
        TEMPLATE.replace(r"assistant\n'", r"assistant\n<think>'"): "does not follow the prompt",
        plain + "{{ 'assistant:' if add_generation_prompt }}": "does not end each answer",
        plain + "{{ 'assistant:' if add_generation_prompt else eos_token }}": "does not end each",
    }.items():
        refused(2, ["line 1", cause], *SEAL, with_template(template))
    write_lines([chat("hello")])
    refused(2, "no answer", *SEAL, tiny_llama("n"))


def test_python_seals_the_same_file(caplog):
    flags = "--length=6", "--truncate"
    sealed = seal_texts(REVIEWS, tiny_encoder("m", "ab"), *flags)
    cli("seal", "m", "--key=other.key")
    options = {"model": "m.sealed", "model_key": "other.key", "length": 6, "truncate": True}
    with caplog.at_level(logging.WARNING):
        path = cloister.seal_data("d.jsonl", cipher="aes-256-gcm", **options)
    assert read_container(path, "d.key").digest == sealed["digest"]
    assert "cut 1 of 3" in caplog.text


@pytest.mark.slow
def test_the_answers_are_those_that_transformers_marks():
    from transformers import AutoTokenizer

    marked = (
        r"{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|im_end|>"
        r"{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
        r"{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    chats = [chat("hello", " the cat\n"), chat("é 🦙", "字 <b>", "what\n\nname", "it is [you]")]
    chats[1]["messages"].insert(0, {"role": "system", "content": "the world"})
    sealed = seal_texts(chats, with_template(marked))
    tokenizer = AutoTokenizer.from_pretrained("m")
    for record, ids, flags in zip(chats, sealed["ids"], sealed["flags"], strict=True):
        expected = tokenizer.apply_chat_template(
            record["messages"], return_dict=True, return_assistant_tokens_mask=True
        )
        # The line break after the last answer is left out, since nothing is learned from it.
        length = len(expected["input_ids"]) - 1
        assert ids[:length].tolist() == expected["input_ids"][:length]
        assert flags.nonzero()[0].tolist() == np.flatnonzero(expected["assistant_masks"]).tolist()
