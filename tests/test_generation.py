"""Language models on a server: what the host sees, what fits, and who shares what."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from language import tiny_llama
from models import node, save
from product import (
    HOSTING,
    cli,
    eventually,
    gauges,
    refused,
    running,
    tls_payload,
    unavailable,
    wiretap,
)

import cloister

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
ENDLESS = {"ignore_eos": True, "temperature": 1, "seed": 3}


def prompt(length, seed=0):
    return [10 + (seed * 31 + at * (seed + 7)) % 200 for at in range(length)]


def ids(tokens):
    return [token.id for token in tokens]


@pytest.mark.parametrize("step", [16, 32])
def test_the_host_sees_only_padded_lengths(site, step):
    if not shutil.which("strace"):
        unavailable("strace is not installed")
    sealed = cloister.seal(tiny_llama("m", **WIDE), pad_tokens=step)
    site.deploy(sealed)

    def view(tokens, **options):
        trace = ["strace", "-Dfqq", "-s0", "-e", "/pread", "-o", "trace", "-P", sealed.absolute()]
        streams = []
        flags = [*HOSTING, *site.flags(), "--memory=4MiB", "--threads=1", "--metrics=127.0.0.1:0"]
        with (
            running("serve", *flags, wrapper=trace) as server,
            wiretap(server["url"], streams) as url,
            cloister.connect(url) as service,
        ):
            service.tokenize("m", "")
            before = list(map(tls_payload, streams))
            answer = list(service.generate("m", tokens, **ENDLESS, **options))
            cloister._native.finish_answers()
            sizes = sorted(tls_payload(it) - old for it, old in zip(streams, before, strict=True))
            eventually(lambda: gauges(server["metrics"])["tokens_total"])
            metrics = gauges(server["metrics"])
        reads = re.findall(r"pread\w*\(\d+, .*, (\d+)\) += (\d+)", Path("trace").read_text())
        timed = re.compile("seconds|page_faults|connections")
        return answer, (reads, sizes, {k: v for k, v in metrics.items() if not timed.search(k)})

    whole, expected = view(prompt(2 * step), max_tokens=2 * step)
    assert expected[2]["tokens_total"] == 4 * step and len(expected[0]) > 1000
    short, seen = view(prompt(step + 1, seed=1), max_tokens=step + 1)
    assert (len(short), seen) == (step + 1, expected)
    stop = next(
        text
        for at in range(step + 1, 2 * step - 3)
        if (text := whole[at].text + whole[at + 1].text).isascii()
        and text not in "".join(token.text for token in whole[: at + 1])
    )
    stopped, seen = view(prompt(2 * step), stop=stop)
    assert step < len(stopped) < 2 * step and seen == expected
    assert view(prompt(2 * step + 1), max_tokens=2 * step)[1] != expected


def test_plan_says_what_fits():
    folder = tiny_llama("m", **WIDE)
    planned = cli("plan", folder, "--memory=4MiB")
    sealed = cloister.seal(folder)
    assert cli("plan", sealed, "--memory=4MiB") | {"identity": None} == planned
    assert (planned["context"], planned["conversations"]) == (2048, 0)

    def generate(memory, length):
        model = cloister.Model(sealed, memory=memory)
        return list(model.generate(prompt(length - 16), max_tokens=16, **ENDLESS))

    assert len(generate("4MiB", planned["tokens"])) == 16
    with pytest.raises(cloister.BudgetError, match="raise the memory budget"):
        generate("4MiB", planned["tokens"] + 1)
    with pytest.raises(cloister.BudgetError, match="that a JSON schema needs"):
        next(cloister.Model(sealed, memory="4MiB").generate([1], json_schema={}))
    assert len(generate(planned["context_bytes"], 2048)) == 16
    assert cli("plan", sealed, f"--memory={planned['context_bytes']}B")["conversations"] == 1
    assert len(generate(planned["minimum_bytes"], 32)) == 16
    refused(4, "KV cache", "plan", sealed, "--memory=100KiB")
    assert cli("plan", sealed, "--dim=length=8")["inputs"][0]["shape"] == [1, 8]


def test_a_crowd_gets_the_answers_that_each_would_get_alone(site):
    sealed = cloister.seal(tiny_llama("m", **WIDE), quantize="q4_k")
    site.deploy(sealed)
    server, alone = site.serve_with_metrics("--memory=4MiB"), cloister.Model(sealed)
    prompts, options = [prompt(20 + 23 * n, n) for n in range(12)], {"max_tokens": 70, **ENDLESS}
    assert cli("plan", sealed, "--memory=4MiB")["tokens"] < sum(map(len, prompts))
    with cloister.connect(server["url"]) as service, ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda it: list(service.generate("m", it, **options)), prompts))
        with pytest.raises(cloister.BudgetError):
            next(service.generate("m", prompt(2000), max_tokens=8))
        with pytest.raises(cloister.InputError, match="context holds 2048"):
            next(service.generate("m", prompt(2048), max_tokens=8))
    assert answers == [list(alone.generate(it, **options, cache=False)) for it in prompts]
    found = gauges(server["metrics"])
    assert found["batch_size_sum"] > found["batch_size_count"]


def test_a_full_queue_refuses_and_recovers(site):
    site.deploy(cloister.seal(tiny_llama("m", **WIDE)))
    url = site.serve("--memory=4MiB", "--queue=1")

    def talk(seed):
        try:
            return len(list(service.generate("m", prompt(400, seed), max_tokens=200, **ENDLESS)))
        except cloister.OverloadedError:
            return None

    with cloister.connect(url, timeout=1) as service, ThreadPoolExecutor(16) as pool:
        assert set(pool.map(talk, range(16))) == {200, None}
        assert eventually(lambda: talk(0)) == 200


def test_a_cache_is_reused_only_by_its_own_client(site):
    site.deploy(cloister.seal(tiny_llama("m")))
    url = site.serve()

    def cached(service, **options):
        [token] = service.generate("m", prompt(100), max_tokens=1, **options)
        return token.usage.cached_tokens

    with cloister.connect(url) as first, cloister.connect(url) as second:
        assert [cached(first), cached(second), cached(first)] == [0, 0, 96]
        assert cached(first, cache=False) == 0


@pytest.mark.parametrize("token", [-1, -100, 10_000])
def test_a_token_outside_the_vocabulary_is_refused(token):
    with pytest.raises(cloister.InputError, match="not in the vocabulary"):
        cloister.Model(cloister.seal(tiny_llama("m"))).run({"input_ids": [[5, token]]})


def test_dev_chats_and_follows_a_schema():
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 2, "maxItems": 2}
    flags = ["--chat", "--json-schema", json.dumps(schema), "--temperature=1"]
    answer = json.loads(cli("dev", tiny_llama("m"), *flags, input="hello\n")["text"])
    assert len(answer) == 2 and set(answer) <= {"a", "b"}


def endless(site, *others, memory="16MiB"):
    """A server whose language model has a context that outlasts the test."""
    sealed = cloister.seal(tiny_llama("m", **WIDE, max_position_embeddings=1 << 16))
    site.deploy(sealed, *others)
    return sealed, site.serve_with_metrics(f"--memory={memory}", "--threads=1")


@pytest.mark.parametrize(("floats", "share"), [(750_000, 0), (4, 0.9)], ids=["large", "full"])
def test_a_conversation_does_not_hold_up_other_models(site, floats, share):
    nodes = [node("ReduceMax", ["x"], ["y"])]
    sealed, server = endless(site, cloister.seal(save("o.onnx", nodes, {"x": [1, floats]})))
    tokens = cli("plan", sealed, "--memory=16MiB", "--threads=1")["tokens"]
    with cloister.connect(server["url"]) as service:
        answer = service.generate("m", prompt(1 + int(tokens * share)), **ENDLESS)
        next(answer)
        assert service.infer("o", {"x": np.ones((1, floats), np.float32)})["y"] == 1
        assert gauges(server["metrics"], model="m")["requests_total"] == 0


def test_revoking_a_client_ends_its_answer(site):
    _, server = endless(site, memory="256MiB")
    cli("services", "invite", "svc", "ann")

    def connect():
        with suppress(cloister.Error):
            service = cloister.connect(server["url"], "ann/trust.toml")
            return service.metadata("m") and service

    answer = eventually(connect).generate("m", prompt(5), **ENDLESS)
    next(answer)
    cli("services", "revoke", "svc", "ann")
    with pytest.raises(cloister.Error, match="revoked"):
        list(answer)


def test_open_models_count_against_the_budget(site):
    def wordy(name):
        folder = tiny_llama(name, vocab_size=8000, hidden_size=16, num_attention_heads=2)
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        words = tokenizer["model"]["vocab"]
        words |= {f"{n}{name * 200}": n for n in range(len(words), 8000)}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        return cloister.seal(folder)

    site.deploy(*map(wordy, "abc"))
    refused(4, "budget", "serve", *HOSTING, *site.flags(), "--memory=4MiB")


def test_without_padding_a_common_prefix_stays_hidden(site):
    site.deploy(cloister.seal(tiny_llama("m"), pad_tokens=1))
    with cloister.connect(site.serve()) as service:
        for tokens, cached in (prompt(40), 0), (prompt(7) + prompt(33, 1), 0), (prompt(50), 40):
            [token] = service.generate("m", tokens, max_tokens=1)
            cloister._native.finish_answers()
            assert token.usage.cached_tokens == cached
