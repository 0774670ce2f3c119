import os
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

StrPath: TypeAlias = str | os.PathLike[str]
Given: TypeAlias = tuple[str, tuple[int, ...], NDArray[np.uint8]] | StrPath
Answer: TypeAlias = tuple[list[tuple[str, str, list[int], NDArray[np.uint8]]], str, list[str]]
Thresholds: TypeAlias = tuple[float, float] | None

VERSION: str
SIMULATION_WARNING: str

def main(arguments: list[str]) -> int: ...
def seal(
    model: StrPath,
    destination: tuple[StrPath | None, StrPath | None, str],
    extras: tuple[StrPath | None, StrPath | None, StrPath | None],
    bounds: list[tuple[str, int]],
    /,
) -> StrPath: ...
def deploy(
    name: str, models: list[StrPath], options: dict[str, object], /
) -> tuple[str, int, bool, list[str]]: ...
def seal_data(source: StrPath, options: dict[str, object], /) -> StrPath: ...
def train(
    places: dict[str, object],
    recipe: tuple[str, list[tuple[str, int]]],
    means: tuple[str | None, int | None, int],
    on_step: Callable[[str], None],
    /,
) -> str: ...

class Cancellation:
    def cancel(self) -> None: ...

class Model:
    def __init__(
        self, path: StrPath, key: StrPath | None, memory: str | None, threads: int, /
    ) -> None: ...
    def metadata(self) -> str: ...
    def run(self, inputs: list[tuple[str, Given]], thresholds: Thresholds, /) -> Answer: ...

class Service:
    id: str
    models: list[str]
    simulated: bool
    def __init__(
        self,
        urls: list[str],
        trust: StrPath,
        credentials: tuple[StrPath | None, StrPath | None],
        only: str | None,
        timeout: float,
        /,
    ) -> None: ...
    def metadata(self, model: str) -> str: ...
    def infer(
        self,
        model: str,
        inputs: list[tuple[str, Given]],
        thresholds: Thresholds,
        cancellation: Cancellation,
        /,
    ) -> Answer: ...
