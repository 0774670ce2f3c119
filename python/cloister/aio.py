"""The client for asyncio."""

from __future__ import annotations

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from cloister import _native, _service
from cloister._boxes import OVERLAP, THRESHOLD, Box
from cloister._errors import NetworkError
from cloister._generation import unpack_token
from cloister._tables import pack_table
from cloister._texts import (
    pack_texts,
    parse_classes,
    parse_entities,
    parse_ranking,
)

if TYPE_CHECKING:
    from collections.abc import AsyncGenerator, Callable, Sequence

    from typing_extensions import Unpack

    from cloister._answers import AnswerDict, AnswerList
    from cloister._arrays import Input, Inputs, StrPath
    from cloister._embeddings import AnswerArray
    from cloister._generation import ChatOptions, GenerationOptions, Prompt, Token
    from cloister._metadata import Metadata
    from cloister._tables import Table, TableOptions
    from cloister._texts import Class, Entity, Ranked, Texts

__all__ = ["Service", "connect"]

_T = TypeVar("_T")
# Further calls wait here. Each takes one of the server's connections.
_MOST_CALLS = 64


async def connect(
    url: str | Sequence[str],
    trust: StrPath = "trust.toml",
    *,
    identity: StrPath | None = None,
    credential: StrPath | None = None,
    service: str | None = None,
    timeout: float = 600.0,
    receipts: bool = False,
) -> Service:
    """Attests the server, as `cloister.connect` does."""
    cancellation = _native.Cancellation()
    try:
        options = (identity, credential), service, (timeout, receipts), cancellation
        return Service(await asyncio.to_thread(_service.attest, url, trust, *options))
    finally:
        cancellation.cancel()


class Service:
    """A `cloister.Service` whose calls are awaited. Cancelling one withdraws it from the server."""

    def __init__(self, service: _service.Service) -> None:
        self._service: _service.Service | None = service
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self.id: str = service.id
        self.models: tuple[str, ...] = service.models
        self.simulated: bool = service.simulated

    async def metadata(self, model: str) -> Metadata:
        """Returns a model's inputs, outputs, labels and preprocessing."""
        return await self._call(lambda service, end: service._metadata(model, end))

    async def infer(
        self, model: str, inputs: Inputs | Texts | Table, *, preprocess: StrPath | None = None
    ) -> AnswerDict:
        """Returns the outputs by name. The inputs must stay as they are until then."""
        return await self._call(lambda service, end: service._infer(model, inputs, preprocess, end))

    async def predict(
        self,
        model: str,
        rows: Table,
        output: StrPath | None = None,
        **options: Unpack[TableOptions],
    ) -> AnswerDict:
        """Returns the answers for a table, as `Model.predict` does."""
        table = pack_table(rows, options)
        return await self._call(lambda own, end: own._rows(model, table, (True, output), end))

    async def generate(
        self, model: str, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> AsyncGenerator[Token, None]:
        """Yields a language model's answer, for `async for`. Closing or cancelling it ends that."""
        answer, record = await self._call(
            lambda service, end: service._generate(model, prompt, options, end)
        )
        pool, cancellation = self._pool(), _native.Cancellation()
        try:
            while fields := await asyncio.wrap_future(pool.submit(answer.next, cancellation)):
                yield unpack_token(fields, record)
        finally:
            cancellation.cancel()
            answer.close()

    async def tokenize(
        self, model: str, prompt: Prompt, **options: Unpack[ChatOptions]
    ) -> list[int]:
        """Returns the token numbers that `generate` would send for a prompt."""
        return await self._call(lambda service, end: service._tokenize(model, prompt, options, end))

    async def embed(self, model: str, texts: Texts) -> AnswerArray:
        """Returns a row of float32 for each text."""
        packed = pack_texts(texts, None, "embedding")
        return await self._call(lambda service, end: service._embed(model, packed, end))

    async def classify(
        self, model: str, texts: Texts, query: str | None = None
    ) -> AnswerList[list[Class]]:
        """Returns each text's five best classes. With a `query`, each is the second of a pair."""
        return await self._texts(model, pack_texts(texts, query, "classification"), parse_classes)

    async def entities(self, model: str, texts: Texts) -> AnswerList[list[Entity]]:
        """Returns the entities that a token classifier finds in each text."""
        return await self._texts(model, pack_texts(texts, None, "entities"), parse_entities)

    async def rank(self, model: str, query: str, texts: Texts) -> AnswerList[Ranked]:
        """Scores each text against `query` with a cross-encoder, and returns the best first."""
        return await self._texts(model, pack_texts(texts, query, "classification"), parse_ranking)

    async def detect(
        self,
        model: str,
        image: Input,
        threshold: float = THRESHOLD,
        overlap: float = OVERLAP,
        *,
        preprocess: StrPath | None = None,
    ) -> AnswerList[Box]:
        """Returns the boxes that a detector finds in one photo or array."""
        limits = threshold, overlap
        return await self._call(
            lambda service, end: service._detect(model, image, limits, preprocess, end)
        )

    async def close(self) -> None:
        """Refuses further calls. Calls that are in flight continue."""
        self._service = None
        # An answer that is being streamed keeps the pool, whose threads end with the last of them.
        self._pools.clear()

    async def __aenter__(self) -> Service:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<cloister.aio.Service {self.id}>"

    def _pool(self) -> ThreadPoolExecutor:
        """Returns this process's pool. A pool copied by `fork` has lost its threads."""
        if (process := os.getpid()) not in self._pools:
            self._pools[process] = ThreadPoolExecutor(_MOST_CALLS, "cloister")
        return self._pools[process]

    async def _texts(
        self, model: str, texts: _native.Texts, parse: Callable[[_native.Answer], list[_T]]
    ) -> AnswerList[_T]:
        return await self._call(lambda service, end: service._texts(model, texts, parse, end))

    async def _call(self, work: Callable[[_service.Service, _native.Cancellation], _T]) -> _T:
        if self._service is None:
            raise NetworkError("the connection was closed; call cloister.aio.connect again")
        cancellation = _native.Cancellation()
        try:
            return await asyncio.wrap_future(self._pool().submit(work, self._service, cancellation))
        finally:
            cancellation.cancel()
