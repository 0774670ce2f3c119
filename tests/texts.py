"""Files of texts and chats, and what sealing makes of them."""

import json
from pathlib import Path

import numpy as np
from containers import read_container
from product import cli

REVIEWS = [
    {"text": "the cat met zoe", "label": "good"},
    {"text": "ann met the dog in paris", "label": "bad"},
    {"text": "lee, the cat", "label": "good"},
]


def chat(*turns):
    """The user and the assistant take turns."""
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, turns, strict=False)]}


def write_lines(records, path="d.jsonl"):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def seal_texts(source, model, *flags, output="d.sealed"):
    """The command's result, with each example's `target`, `ids` and `flags` as they are stored."""
    source = write_lines(source) if isinstance(source, list) else source
    flags = *flags, "-o", output, "--cipher=aes-256-gcm"
    result = cli("data", "seal", source, "--for", model, *flags)
    [section] = read_container(result["sealed"], result["key"]).sections
    records = np.frombuffer(section, np.int32).reshape(result["examples"], -1)
    width, length = 1 if result["classes"] else result["targets"] or 0, result["shape"][1]
    target, ids, marks, rest = np.split(records, np.cumsum([width, length, length]), axis=1)
    assert not rest.any()
    return result | {"target": target.view(np.float32), "ids": ids, "flags": marks}
