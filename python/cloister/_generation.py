"""Prompts for language models, and the tokens of their answers."""

from __future__ import annotations

import atexit
import json
import operator
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

from cloister import _native
from cloister._answers import Answer, recorded
from cloister._arguments import check_finite, check_whole
from cloister._errors import InputError

if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Sequence

    from numpy.typing import NDArray

    Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | NDArray[Any]


class Usage(NamedTuple):
    """The tokens that an answer took. `cached_tokens` of the prompt were not computed again."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class _TokenFields(NamedTuple):
    id: int
    text: str
    logprob: float
    top_logprobs: list[tuple[int, float]]
    finish_reason: Literal["stop", "length"] | None = None
    usage: Usage | None = None


class Token(_TokenFields, Answer):
    """One token of an answer.

    `text` is what can be shown now, and may be empty: the texts of all tokens add up to the answer.
    `top_logprobs` has the numbers and log-probabilities of the likeliest tokens, if they were asked
    for. Only the last token has a `finish_reason` and a `usage`.
    """


class ChatOptions(TypedDict, total=False):
    """What a chat template gets beside the messages."""

    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None


class GenerationOptions(ChatOptions, total=False):
    """The keywords of `generate`. One that is left out, or None, keeps the model's default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    top_logprobs: int | None
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | str | None
    ignore_eos: bool
    cache: bool


_WHOLE = "max_tokens", "top_k", "seed", "top_logprobs"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
_REAL = "temperature", "top_p", "min_p", *_PENALTIES
_NOT_A_PROMPT = "give the prompt as text, as a list of messages or as a flat list of token numbers"

open_answers: weakref.WeakSet[_native.RemoteAnswer] = weakref.WeakSet()


@atexit.register
def _finish_answers() -> None:
    """A connection that ended with the process would show the host where its answer ended."""
    for answer in list(open_answers):
        answer.close()
    _native.finish_answers()


def check_keywords(given: Mapping[str, object], kind: type[object]) -> None:
    if unknown := sorted(given.keys() - kind.__annotations__.keys()):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a text is not valid Unicode: {error}") from None
    return text


def pack_prompt(prompt: Prompt, options: ChatOptions) -> _native.Prompt:
    tools, variables = options.get("tools"), options.get("chat_template_kwargs")
    if isinstance(prompt, bytes | bytearray | Mapping) or not isinstance(prompt, Iterable):
        raise InputError(_NOT_A_PROMPT)
    items: list[Any] = [] if isinstance(prompt, str) else list(prompt)
    if items and all(isinstance(item, Mapping) for item in items):
        return (_to_json("the chat", [items, tools or [], variables or {}]),)
    if tools or variables:
        raise InputError("tools and chat_template_kwargs need a list of messages as the prompt")
    if isinstance(prompt, str):
        return check_text(prompt)
    try:
        ids = [operator.index(item) for item in items]
    except TypeError:
        raise InputError(_NOT_A_PROMPT) from None
    if not all(0 <= number < 1 << 32 for number in ids):
        raise InputError("a token's number is not in the vocabulary; use this model's tokenizer")
    return ids


def pack_options(options: GenerationOptions) -> tuple[str, bool]:
    check_keywords(options, GenerationOptions)
    given: dict[str, Any] = {name: it for name, it in options.items() if it is not None}
    check_whole(0, **{name: given.get(name) for name in _WHOLE})
    check_finite(**{name: given.get(name) for name in _REAL})
    settings: dict[str, object] = {name: int(given[name]) for name in _WHOLE if name in given}
    settings |= {name: float(given[name]) for name in _REAL if name in given}
    settings["ignore_eos"] = bool(given.get("ignore_eos"))
    stop = given.get("stop", [])
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(each, str) for each in stops):
        raise InputError(f"stop must be a text or a list of texts, not {stop!r}")
    settings["stop"] = stops
    try:
        biases = given.get("logit_bias", {}).items()
        settings["logit_bias"] = [(int(token), float(bias)) for token, bias in biases]
    except (AttributeError, TypeError, ValueError):
        raise InputError("logit_bias must map token numbers to numbers") from None
    if (schema := given.get("json_schema")) is not None:
        is_text = isinstance(schema, str)
        settings["json_schema"] = schema if is_text else _to_json("json_schema", schema)
    return _to_json("a setting", settings), bool(given.get("cache", True))


def unpack_token(fields: _native.Token, record: _native.Record | None) -> Token:
    number, text, logprob, top, end = fields
    reason, usage = (None, None) if end is None else (end[0], Usage(*end[1]))
    token = Token(number, text, logprob, top, reason, usage)
    return recorded(token, record) if record else token


def tokens(
    take: Callable[[], _native.Token | None], record: _native.Record | None = None
) -> Generator[Token, None, None]:
    """Yields an answer's tokens. Once this lets go of `take`, the answer ends."""
    try:
        while fields := take():
            yield unpack_token(fields, record)
    finally:
        # A traceback would keep it.
        del take


def _to_json(what: str, value: object) -> str:
    def plain(other: object) -> object:
        if isinstance(other, Mapping):
            return dict(other)
        raise TypeError(f"it holds a {type(other).__name__}")

    try:
        text = json.dumps(
            value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=plain
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} is not JSON: {error}") from None
    return check_text(text)
