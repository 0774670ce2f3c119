"""Sealing data, and training on it."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cloister import _native
from cloister._arguments import check_finite, check_whole, naming_options, texts
from cloister._errors import InputError

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from cloister._arrays import StrPath


@dataclass(frozen=True)
class Score:
    """A model's loss and accuracy on the validation set."""

    loss: float
    accuracy: float | None
    """From 0 to 1. None in a regression."""


@dataclass(frozen=True)
class Step:
    """The loss and accuracy of one training step."""

    step: int
    """The step's number, counting from 1."""
    loss: float
    accuracy: float | None
    validation: Score | None


@dataclass(frozen=True)
class Trained:
    """The result of `train`."""

    sealed: Path
    steps: int
    loss: float
    accuracy: float | None
    validation: Score | None
    weights_sha256: str
    resumed_at: int
    """The number of steps that the checkpoint already had."""
    history: tuple[Step, ...]
    """The steps of the whole run. Past 1,000 steps, each entry is the mean of several."""


def _scores(found: dict[str, Any]) -> tuple[float, float | None, Score | None]:
    return found["loss"], found["accuracy"], found["validation"] and Score(**found["validation"])


def _step(found: dict[str, Any]) -> Step:
    return Step(found["step"], *_scores(found))


def seal_data(
    source: StrPath,
    targets: StrPath | None = None,
    *,
    output: StrPath | None = None,
    key: StrPath | None = None,
    cipher: str = "aegis-128l",
    labels: StrPath | None = None,
    regression: bool = False,
    scale: float | None = None,
    split: str | None = None,
    target: str | int | Sequence[str | int] = (),
    drop: str | int | Sequence[str | int] = (),
    keep: str | int | Sequence[str | int] = (),
    categorical: str | int | Sequence[str | int] = (),
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    header: bool | None = None,
    skip_lines: int | Sequence[int] = (),
    decimal: str | None = None,
) -> Path:
    """Does what `cloister data seal` does, and returns the sealed file's path.

    It logs which column of a table is the target, and what was left out, to the logger "cloister".
    """
    edges = size if size is None or isinstance(size, (tuple, list)) else (size, size)
    for edge in edges or ():
        check_whole(1, size=edge)
    lines = [*skip_lines] if isinstance(skip_lines, Iterable) else [skip_lines]
    for line in lines:
        check_whole(1, skip_lines=line)
    check_whole(1, channels=channels)
    check_finite(scale=scale)
    options: dict[str, object] = {"targets": targets, "output": output, "key": key}
    options |= {"cipher": cipher, "labels": labels, "regression": regression, "scale": scale}
    options |= {"split": split, "target": texts(target), "drop": texts(drop)}
    options |= {"keep": texts(keep), "categorical": texts(categorical)}
    options |= {"header": header, "skip_lines": lines, "decimal": decimal}
    with naming_options():
        path, notes = _native.seal_data(source, options | {"size": edges, "channels": channels})
    # A warning shows even where logging is not set up. A target that the call has named needs none.
    for note in notes:
        is_expected = bool(texts(target)) and note.startswith("the target is")
        level = logging.INFO if is_expected else logging.WARNING
        logging.getLogger("cloister").log(level, "%s: %s", source, note)
    return Path(path)


def train(
    model: StrPath | None = None,
    data: StrPath | None = None,
    *,
    state: StrPath,
    output: StrPath,
    validation: StrPath | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch: int | None = None,
    optimizer: str | None = None,
    lr: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    schedule: str | None = None,
    warmup: int | None = None,
    loss: str | None = None,
    seed: int = 0,
    shuffle: bool = True,
    augment: str | Sequence[str] = (),
    lora: int | None = None,
    lora_alpha: float | None = None,
    clip: float | None = None,
    accumulate: int | None = None,
    freeze: str | Sequence[str] = (),
    train_only: str | Sequence[str] = (),
    new_head: bool = False,
    validate_every: int | None = None,
    memory: str | int | None = None,
    threads: int | None = None,
    mirror_every: int = 1,
    key: StrPath | None = None,
    model_key: StrPath | None = None,
    data_key: StrPath | None = None,
    weights: StrPath | None = None,
    labels: StrPath | None = None,
    preprocess: StrPath | None = None,
    dims: Mapping[str, int] | None = None,
    plot: StrPath | None = None,
    on_step: Callable[[Step], object] | None = None,
) -> Trained:
    """Does what `cloister train` does. Repeating the call resumes from the checkpoint.

    A table needs no `model`. If the result is no better than a constant answer, that is logged as a
    warning. An exception in `on_step`, or Ctrl-C, ends the run and loses only that step.
    """
    if data is None:
        raise InputError("name the sealed training set with data=")
    bounds = list((dims or {}).items())
    check_whole(1, steps=steps, batch=batch, validate_every=validate_every, threads=threads)
    check_whole(1, **{f"dims[{name!r}]": most for name, most in bounds})
    check_whole(1, lora=lora, accumulate=accumulate)
    check_finite(lora_alpha=lora_alpha, clip=clip)
    check_whole(0, warmup=warmup, seed=seed, mirror_every=mirror_every)
    check_finite(epochs=epochs, lr=lr, momentum=momentum, weight_decay=weight_decay)
    places: dict[str, object] = {"model": model, "data": data, "state": state, "output": output}
    places |= {"validation": validation, "key": key, "model_key": model_key, "data_key": data_key}
    places |= {"weights": weights, "labels": labels, "preprocess": preprocess, "plot": plot}
    wishes: dict[str, object] = {"steps": steps, "epochs": epochs, "batch": batch, "seed": seed}
    wishes |= {"optimizer": optimizer, "lr": lr, "momentum": momentum, "weight_decay": weight_decay}
    wishes |= {"schedule": schedule, "warmup": warmup, "loss": loss, "shuffle": shuffle}
    wishes |= {"freeze": texts(freeze), "train_only": texts(train_only), "new_head": new_head}
    wishes |= {"augment": texts(augment), "clip": clip, "accumulate": accumulate}
    wishes |= {"lora": lora, "lora_alpha": lora_alpha}
    # NumPy's numbers are welcome too.
    text = json.dumps(wishes | {"validate_every": validate_every}, default=lambda n: n.item())
    means = (None if memory is None else str(memory), threads, mirror_every)

    def observe(line: str) -> None:
        if on_step is not None:
            on_step(_step(json.loads(line)))

    observer = None if on_step is None else observe
    with naming_options():
        found = json.loads(_native.train(places, (text, bounds), means, observer))
    if found["warning"]:
        logging.getLogger("cloister").warning("%s: %s", output, found["warning"])
    history = tuple(map(_step, found["history"]))
    rest = found["weights_sha256"], found["resumed_at"], history
    return Trained(Path(output), found["steps"], *_scores(found), *rest)
