"""Calling models on an attested server."""

from __future__ import annotations

import warnings
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from cloister import _native
from cloister._answers import AnswerDict, AnswerList, recorded
from cloister._arrays import pack, unpack
from cloister._boxes import OVERLAP, THRESHOLD, Box, parse_boxes, thresholds
from cloister._errors import NetworkError, SimulationWarning
from cloister._generation import (
    ChatOptions,
    check_keywords,
    open_answers,
    pack_options,
    pack_prompt,
    tokens,
)
from cloister._metadata import Metadata, parse_metadata
from cloister._tables import is_table, pack_table, unpack_table
from cloister._texts import (
    find_texts,
    pack_texts,
    parse_classes,
    parse_embeddings,
    parse_entities,
    parse_ranking,
)

if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Sequence

    from typing_extensions import Unpack

    from cloister._arrays import Input, Inputs, StrPath
    from cloister._embeddings import AnswerArray
    from cloister._generation import GenerationOptions, Prompt, Token
    from cloister._tables import Table, TableOptions
    from cloister._texts import Class, Entity, Ranked, Texts

_T = TypeVar("_T")


def connect(
    url: str | Sequence[str],
    trust: StrPath = "trust.toml",
    *,
    identity: StrPath | None = None,
    credential: StrPath | None = None,
    service: str | None = None,
    timeout: float = 600.0,
    receipts: bool = False,
) -> Service:
    """Attests the server at `url` against the trust file, and returns only if it passes.

    With several URLs, a call tries the next when one is unreachable, untrusted or overloaded.
    `identity` is the owner's identity and `credential` an invited client's token, if they are not
    beside the trust file. `service` accepts only that one of the trust file's services. `timeout`
    limits each request, in seconds. With `receipts`, each answer has a signed `receipt`.
    """
    options = timeout, receipts
    return attest(url, trust, (identity, credential), service, options, _native.Cancellation())


def attest(
    url: str | Sequence[str],
    trust: StrPath,
    credentials: tuple[StrPath | None, StrPath | None],
    service: str | None,
    options: tuple[float, bool],
    cancellation: _native.Cancellation,
) -> Service:
    urls = url.split(",") if isinstance(url, str) else list(url)
    native = _native.Service(urls, trust, credentials, service, options, cancellation)
    if native.simulated:
        warnings.warn(_native.SIMULATION_WARNING, SimulationWarning, stacklevel=3)
    return Service(native)


class Service:
    """Attested connections, made by `connect`.

    It reconnects and attests again as needed, and before the server's certificate expires. Calls
    from several threads run at once, and release the GIL while they wait. A forked process makes
    connections of its own, at its first call.

    A model is `NAME` for its newest version, or `NAME@VERSION` for one that the owner has kept.
    Each answer is also a `cloister.Answer`, which says which version gave it.
    """

    def __init__(self, native: _native.Service) -> None:
        self._native: _native.Service | None = native
        self.id: str = native.id
        self.models: tuple[str, ...] = tuple(native.models)
        self.simulated: bool = native.simulated

    def metadata(self, model: str) -> Metadata:
        """Returns a model's inputs, outputs, labels and preprocessing."""
        return self._metadata(model, _native.Cancellation())

    def infer(
        self, model: str, inputs: Inputs | Texts | Table, *, preprocess: StrPath | None = None
    ) -> AnswerDict:
        """Returns the outputs by name, in graph order.

        Each input is an array, or the path of a .npy, .npz, JPEG or PNG file. A photo is prepared
        here, by the preset or file that `preprocess` names, or else as the model's metadata says.
        An encoder also takes texts, and a model for rows a table, as in `Model.run`.
        """
        return self._infer(model, inputs, preprocess, _native.Cancellation())

    def predict(
        self,
        model: str,
        rows: Table,
        output: StrPath | None = None,
        **options: Unpack[TableOptions],
    ) -> AnswerDict:
        """Returns the answers for a table, as `Model.predict` does."""
        return self._rows(model, pack_table(rows, options), (True, output), _native.Cancellation())

    def generate(
        self, model: str, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> Generator[Token, None, None]:
        """Yields a language model's answer as it arrives, as `Model.generate` does.

        It returns once the first token is here. Closing the generator ends the answer.
        """
        cancellation = _native.Cancellation()
        answer, record = self._generate(model, prompt, options, cancellation)
        return tokens(partial(answer.next, cancellation), record)

    def tokenize(self, model: str, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        """Returns the token numbers that `generate` would send for a prompt."""
        return self._tokenize(model, prompt, options, _native.Cancellation())

    def embed(self, model: str, texts: Texts) -> AnswerArray:
        """Returns a row of float32 for each text."""
        return self._embed(model, pack_texts(texts, None, "embedding"), _native.Cancellation())

    def classify(
        self, model: str, texts: Texts, query: str | None = None
    ) -> AnswerList[list[Class]]:
        """Returns each text's five best classes. With a `query`, each is the second of a pair."""
        packed = pack_texts(texts, query, "classification")
        return self._texts(model, packed, parse_classes, _native.Cancellation())

    def entities(self, model: str, texts: Texts) -> AnswerList[list[Entity]]:
        """Returns the entities that a token classifier finds in each text."""
        packed = pack_texts(texts, None, "entities")
        return self._texts(model, packed, parse_entities, _native.Cancellation())

    def rank(self, model: str, query: str, texts: Texts) -> AnswerList[Ranked]:
        """Scores each text against `query` with a cross-encoder, and returns the best first."""
        packed = pack_texts(texts, query, "classification")
        return self._texts(model, packed, parse_ranking, _native.Cancellation())

    def detect(
        self,
        model: str,
        image: Input,
        threshold: float = THRESHOLD,
        overlap: float = OVERLAP,
        *,
        preprocess: StrPath | None = None,
    ) -> AnswerList[Box]:
        """Returns the boxes that a detector finds in one photo or array, as `Model.detect`."""
        return self._detect(model, image, (threshold, overlap), preprocess, _native.Cancellation())

    def close(self) -> None:
        """Closes the connection."""
        self._native = None

    def __enter__(self) -> Service:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cloister.Service {self.id}>"

    def _metadata(self, model: str, cancellation: _native.Cancellation) -> Metadata:
        return parse_metadata(self._open().metadata(model, cancellation))

    def _infer(
        self,
        model: str,
        inputs: Inputs | Texts | Table,
        preprocess: StrPath | None,
        cancellation: _native.Cancellation,
    ) -> AnswerDict:
        if is_table(inputs, lambda: self._metadata(model, cancellation)):
            return self._rows(model, pack_table(inputs), (False, None), cancellation)
        if texts := find_texts(inputs, lambda: self._metadata(model, cancellation)):
            answer, record = self._open().infer_texts(model, texts, cancellation)
        else:
            options = None, preprocess
            answer, record = self._open().infer(model, pack(inputs), options, cancellation)
        return recorded(AnswerDict(unpack(answer)), record)

    def _rows(
        self,
        model: str,
        table: _native.Table,
        options: _native.TableOptions,
        cancellation: _native.Cancellation,
    ) -> AnswerDict:
        answer, record = self._open().infer_rows(model, table, options, cancellation)
        return recorded(AnswerDict(unpack_table(answer)), record)

    def _texts(
        self,
        model: str,
        texts: _native.Texts,
        parse: Callable[[_native.Answer], list[_T]],
        cancellation: _native.Cancellation,
    ) -> AnswerList[_T]:
        answer, record = self._open().infer_texts(model, texts, cancellation)
        return recorded(AnswerList(parse(answer)), record)

    def _embed(
        self, model: str, texts: _native.Texts, cancellation: _native.Cancellation
    ) -> AnswerArray:
        from cloister._embeddings import AnswerArray

        answer, record = self._open().infer_texts(model, texts, cancellation)
        return recorded(parse_embeddings(answer).view(AnswerArray), record)

    def _generate(
        self,
        model: str,
        prompt: Prompt,
        options: GenerationOptions,
        cancellation: _native.Cancellation,
    ) -> tuple[_native.RemoteAnswer, _native.Record]:
        settings, packed = pack_options(options), pack_prompt(prompt, options)
        answer, record = self._open().generate(model, packed, settings, cancellation)
        open_answers.add(answer)
        return answer, record

    def _tokenize(
        self, model: str, prompt: Prompt, options: ChatOptions, cancellation: _native.Cancellation
    ) -> list[int]:
        check_keywords(options, ChatOptions)
        return self._open().tokenize(model, pack_prompt(prompt, options), cancellation)

    def _detect(
        self,
        model: str,
        image: Input,
        limits: tuple[float, float],
        preprocess: StrPath | None,
        cancellation: _native.Cancellation,
    ) -> AnswerList[Box]:
        inputs = {info.name: image for info in self._metadata(model, cancellation).inputs[:1]}
        options = thresholds(*limits), preprocess
        answer, record = self._open().infer(model, pack(inputs), options, cancellation)
        return recorded(AnswerList(parse_boxes(answer)), record)

    def _open(self) -> _native.Service:
        if self._native is None:
            raise NetworkError("the connection was closed; call cloister.connect again")
        return self._native
