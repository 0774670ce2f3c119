"""Fine-tuning on text gives the same bits however it is run, and refuses what makes no sense."""

import re
from pathlib import Path

import gguf_writer
import pytest
from encoders import tiny_encoder
from gguf import GGMLQuantizationType as Type
from language import tiny_llama
from product import attempt, cli, refused
from texts import REVIEWS, chat, seal_texts
from training import command, train
from workers import Run, finish

import cloister

CHATS = [chat("hello " * n, "the cat is " * (5 - n), "what name", "it is you") for n in range(5)]
FLAGS = "--steps=3", "--batch=5", "--lr=0.003", "--validation=d.sealed"


def sharded():
    """Its feed-forward matrices have several shards, and no size is a multiple of 16."""
    sizes = {"hidden_size": 72, "intermediate_size": 3701, "num_hidden_layers": 1}
    return tiny_llama("m", **sizes, mlp_bias=True)


def quantized():
    return gguf_writer.convert(tiny_llama("m"), "m.gguf", Type.Q4_0)


CASES = {
    "full": (sharded, CHATS, ["--clip=0.5"]),
    "lora": (sharded, CHATS, ["--lora=3"]),
    "quantized": (quantized, CHATS, ["--lora=20", "--accumulate=2"]),
    "encoder": (lambda: tiny_encoder("m", ["bad", "good"]), REVIEWS, ["--accumulate=2"]),
}


def prepared(case):
    make, records, flags = CASES[case]
    seal_texts(records, model := make())
    return model, [*FLAGS, *flags]


def outcome(result):
    return result["weights_sha256"], result["loss"], result["validation"]["loss"]


@pytest.mark.parametrize("case", CASES)
def test_budget_threads_and_instruction_set_change_no_bit(case):
    model, flags = prepared(case)
    text = refused(4, "raise the memory budget", *command(*flags, "--memory=1", model=model))
    least = int(re.search(r"\((\d+) bytes\)", text)[1])
    offered = attempt(*command(), env={"CLOISTER_ISA": "?"}).stderr.split("runs only ")[1].split()
    ways = [(least, 1, ""), (2 * least, 2, ""), *(("1GiB", 2, it.strip(",")) for it in offered)]
    results = set()
    for at, (memory, threads, isa) in enumerate(ways):
        means = f"--memory={memory}", f"--threads={threads}"
        *steps, last = train(*flags, *means, model=model, state=f"s{at}", env={"CLOISTER_ISA": isa})
        assert last["validation"]["loss"] < steps[0]["validation"]["loss"]
        results.add(outcome(last))
    assert len(results) == 1


@pytest.mark.parametrize("case", CASES)
def test_workers_and_resuming_change_no_bit(case, site):
    model, flags = prepared(case)
    expected = outcome(train(*flags, model=model)[-1])
    with Run(site.keys) as run:
        for count, steps in (3, 1), (1, 2), (2, 3):
            run.deploy(count, *flags[1:], f"--steps={steps}", model=model)
            finish(run.start_all("--memory=24MiB"))
    assert outcome(cli("runs", "report", "run/report.sealed", "--key=job.key")) == expected


def test_accumulating_is_a_larger_batch():
    seal_texts(CHATS, model := tiny_llama("m"))
    flags = "--steps=3", "--lora=2", "--clip=0.1"
    whole = train(*flags, "--batch=6", model=model, state="whole")
    parts = train(*flags, "--batch=2", "--accumulate=3", model=model)
    assert whole[:-1] == parts[:-1] and whole[-1]["weights_sha256"] == parts[-1]["weights_sha256"]
    assert train("--epochs=4", "--batch=2", "--accumulate=5", model=model, state="e")[-1]["of"] == 2


def test_python_takes_the_same_options():
    seal_texts(CHATS, model := tiny_llama("m"))
    options = {"steps": 2, "lora": 2, "lora_alpha": 3.0, "clip": 0.1, "accumulate": 2}
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    found = cloister.train(model, "d.sealed", state="own", output="own.sealed", **options)
    assert found.weights_sha256 == train(*flags, model=model)[-1]["weights_sha256"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lora=0"], "--lora must be from 1 to 512"),
        (["--lora=2", "--lora-alpha=-1"], "--lora-alpha must be a number above 0"),
        (["--clip=0"], "--clip must be a number above 0"),
        (["--accumulate=0"], "--accumulate must be at least 1"),
        (["--loss=mse"], "a language model is trained with cross-entropy"),
        (["--augment=flip"], "--augment"),
        (["--lora=2", "--train-only=model.norm"], "none is left to train"),
        (["--context=16"], "beyond the model's context"),
        (["--validation=other.sealed"], "another tokenizer"),
    ],
)
def test_settings_that_make_no_sense_are_refused(flags, cause):
    seal_texts(CHATS, model := tiny_llama("m"))
    seal_texts(CHATS, tiny_llama("n", says="a new token"), output="other.sealed")
    refused(2, cause, *command(*flags, model=model))
    assert not Path("state").exists()


@pytest.mark.parametrize(("case", "lengths"), [("quantized", (41, 70)), ("encoder", (19, 40))])
def test_sets_of_different_lengths_are_padded_alike(case, lengths):
    model, flags = prepared(case)
    expected = train(*flags, model=model, state="alike")[-1]
    for name, length in zip(("v", "long"), lengths, strict=True):
        seal_texts(CASES[case][1], model, f"--length={length}", output=f"{name}.sealed")
    flags.remove("--validation=d.sealed")
    for at, (data, validation) in enumerate([("v", "long"), ("long", "v")]):
        line = *flags, f"--validation={validation}.sealed"
        found = train(*line, model=model, data=f"{data}.sealed", state=f"s{at}")[-1]
        assert found["validation"] == pytest.approx(expected["validation"], rel=1e-5)


def test_a_new_head_must_be_trained():
    model, flags = prepared("encoder")
    line = command(*flags, "--new-head", "--train-only=words", model=model)
    refused(2, 'add "head" to --train-only', *line)


def test_text_files_as_people_write_them():
    model = tiny_llama("m")
    lines = ["hello, the cat", "what, it is you"]
    Path("book.txt").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    Path("joined.csv").write_text("".join(f'text\n"{line}"\n' for line in lines))
    expected = seal_texts([{"text": line} for line in lines], model)["ids"]
    for name in "book.txt", "joined.csv":
        assert (seal_texts(name, model)["ids"] == expected).all()
    messages = [{"role": "system", "content": "the cat"}, *chat("hello", "you")["messages"]]
    expected = seal_texts([{"messages": messages}], model)
    for record, flags in [
        ({"system": "the cat", "prompt": "hello", "completion": "you"}, []),
        ({"turns": messages}, ["--text=turns"]),
    ]:
        found = seal_texts([record], model, *flags)
        assert all((found[part] == expected[part]).all() for part in ("ids", "flags"))
