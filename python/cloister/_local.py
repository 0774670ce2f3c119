"""Sealing models, and running them on this machine."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cloister import _native
from cloister._arrays import pack, unpack
from cloister._boxes import OVERLAP, THRESHOLD, Box, parse_boxes, thresholds
from cloister._errors import InputError
from cloister._generation import ChatOptions, check_keywords, pack_options, pack_prompt, tokens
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
    from collections.abc import Generator

    from numpy.typing import NDArray
    from typing_extensions import Unpack

    from cloister._arrays import Input, Inputs, Outputs, StrPath
    from cloister._generation import GenerationOptions, Prompt, Token
    from cloister._tables import Table, TableOptions
    from cloister._texts import Class, Entity, Ranked, Texts


def seal(
    model: StrPath,
    output: StrPath | None = None,
    *,
    key: StrPath | None = None,
    weights: StrPath | None = None,
    labels: StrPath | None = None,
    preprocess: StrPath | None = None,
    columns: StrPath | None = None,
    boxes: str | None = None,
    dims: Mapping[str, int] | None = None,
    quantize: str | None = None,
    context: int | None = None,
    pad_tokens: int | None = None,
    pooling: str | None = None,
    normalize: bool = False,
    cipher: str = "aegis-128x2",
) -> Path:
    """Encrypts a model, and returns the path of the sealed file.

    The arguments are those of `cloister seal`; `dims` gives the maximum length of dynamic
    dimensions. The key is made beside the sealed file if there is none, and is never overwritten.
    """
    bounds = [(name, _count(f"dims[{name!r}]", most)) for name, most in (dims or {}).items()]
    context = None if context is None else _count("context", context)
    pad_tokens = None if pad_tokens is None else _count("pad_tokens", pad_tokens)
    extras = (weights, labels, preprocess, columns), boxes
    language = quantize, context, pad_tokens
    destination = (output, key, cipher)
    return Path(_native.seal(model, destination, extras, bounds, language, (pooling, normalize)))


def unseal(
    sealed: StrPath, output: StrPath, *, key: StrPath | None = None, adapter: bool = False
) -> Path:
    """Does what `cloister unseal` does, and returns the path that it wrote.

    With `adapter`, that is a folder with only the model's LoRA adapter, which PEFT loads.
    """
    warning, note = _native.unseal(sealed, output, key, adapter)
    for level, message in (logging.WARNING, warning), (logging.INFO, note):
        if message:
            logging.getLogger("cloister").log(level, "%s: %s", sealed, message)
    return Path(output)


class Model:
    """A sealed model that runs in this process, within a memory budget.

    `memory` is a number of bytes or a size such as "16MiB"; the default is 1 GiB, of which a model
    takes only what it can use. `threads` is the most threads to compute on, and changes no result.
    Calls from several threads take turns, and release the GIL while they wait and run.
    """

    def __init__(
        self,
        path: StrPath,
        memory: str | int | None = None,
        threads: int = 1,
        *,
        key: StrPath | None = None,
    ) -> None:
        budget = None if memory is None else str(memory)
        self._native = _native.Model(path, key, budget, _count("threads", threads))
        self.metadata: Metadata = parse_metadata(self._native.metadata())

    def run(self, inputs: Inputs | Texts | Table, *, preprocess: StrPath | None = None) -> Outputs:
        """Returns the outputs by name, in graph order.

        Each input is an array, or the path of a .npy, .npz, JPEG or PNG file. `preprocess`
        is a preset or a file that says how to prepare photos, if the model does not.

        An encoder that was sealed with its tokenizer also takes a text, a list of texts, or
        {"text": texts} with an optional "query". It gives "sentence_embedding" or "logits".

        A model for rows also takes a data frame, or the path of a CSV file.
        """
        if is_table(inputs, lambda: self.metadata):
            return unpack_table(self._native.run_rows(pack_table(inputs), (False, None)))
        if texts := find_texts(inputs, lambda: self.metadata):
            return unpack(self._native.run_texts(texts))
        return unpack(self._native.run(pack(inputs), (None, preprocess)))

    def predict(
        self, rows: Table, output: StrPath | None = None, **options: Unpack[TableOptions]
    ) -> Outputs:
        """Returns the answers for a data frame, a dict of columns or a CSV file, column by column.

        They are "prediction", a classifier's "probability_LABEL", and the columns that the model
        does not take. With `output`, they are also saved as CSV.
        """
        return unpack_table(self._native.run_rows(pack_table(rows, options), (True, output)))

    def generate(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> Generator[Token, None, None]:
        """Yields a language model's answer, and computes each token when it is asked for.

        Messages go through the chat template, and special tokens in them stay text. A text is
        continued as it is, and so are token numbers. `GenerationOptions` lists the keywords.
        """
        settings = pack_options(options)
        return tokens(self._native.generate(pack_prompt(prompt, options), settings).next)

    def tokenize(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        """Returns the token numbers that `generate` would make of a prompt."""
        check_keywords(options, ChatOptions)
        return self._native.tokenize(pack_prompt(prompt, options))

    def embed(self, texts: Texts) -> NDArray[Any]:
        """Returns a row of float32 for each text."""
        return parse_embeddings(self._native.run_texts(pack_texts(texts, None, "embedding")))

    def classify(self, texts: Texts, query: str | None = None) -> list[list[Class]]:
        """Returns each text's five best classes. With a `query`, each is the second of a pair."""
        return parse_classes(self._native.run_texts(pack_texts(texts, query, "classification")))

    def entities(self, texts: Texts) -> list[list[Entity]]:
        """Returns the entities that a token classifier finds in each text."""
        return parse_entities(self._native.run_texts(pack_texts(texts, None, "entities")))

    def rank(self, query: str, texts: Texts) -> list[Ranked]:
        """Scores each text against `query` with a cross-encoder, and returns the best first."""
        return parse_ranking(self._native.run_texts(pack_texts(texts, query, "classification")))

    def detect(
        self,
        image: Input,
        threshold: float = THRESHOLD,
        overlap: float = OVERLAP,
        *,
        preprocess: StrPath | None = None,
    ) -> list[Box]:
        """Returns the boxes that a detector finds in one photo or array, best first.

        A box is kept if its probability is above `threshold`, and its intersection over union
        with each better box of its class is at most `overlap`. A model that suppresses boxes itself
        ignores `overlap`.
        """
        inputs = {info.name: image for info in self.metadata.inputs[:1]}
        return parse_boxes(
            self._native.run(pack(inputs), (thresholds(threshold, overlap), preprocess))
        )

    def __repr__(self) -> str:
        return f"<cloister.Model {self.metadata.name!r}>"


def _count(name: str, value: int) -> int:
    if not hasattr(value, "__index__") or not 0 < value < 2**63:
        raise InputError(f"{name} must be a positive integer, not {value!r}")
    return value
