"""llama.cpp through its C interface, so that Python adds next to nothing to its times."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

_QUIET = llama.llama_log_callback(lambda *_: None)
llama.llama_log_set(_QUIET, None)
llama.llama_backend_init()


class Context:
    """Greedy decoding of one or more sequences."""

    def __init__(self, model: Any, threads: int, sequences: int, flash: bool) -> None:
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max = 512 * sequences, sequences
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        self.context = llama.llama_init_from_model(model, options)
        self.batch = llama.llama_batch_init(512, 0, 1)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def prompt(self, ids: Sequence[int], sequence: int = 0) -> int:
        """Computes a prompt afresh, and returns its next token."""
        self.forget(0, sequence)
        return self._decode([(token, at, sequence) for at, token in enumerate(ids)], 1)[0]

    def forget(self, start: int, sequence: int = -1) -> None:
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.context), sequence, start, -1)

    def steps(self, tokens: list[int], start: int, count: int) -> float:
        """Advances each sequence by `count` tokens, and returns the seconds for one step."""
        begun = time.perf_counter()
        for at in range(start, start + count):
            tokens = self._decode([(it, at, nth) for nth, it in enumerate(tokens)], len(tokens))
        return (time.perf_counter() - begun) / count

    def close(self) -> None:
        llama.llama_batch_free(self.batch)
        llama.llama_free(self.context)

    def _decode(self, rows: list[tuple[int, int, int]], wanted: int) -> list[int]:
        batch = self.batch
        batch.n_tokens = len(rows)
        for row, (token, position, sequence) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.seq_id[row][0] = token, position, sequence
            batch.n_seq_id[row], batch.logits[row] = 1, row >= len(rows) - wanted
        if llama.llama_decode(self.context, batch):
            sys.exit("llama.cpp could not decode")
        logits = (llama.llama_get_logits_ith(self.context, row) for row in range(-wanted, 0))
        return [int(np.ctypeslib.as_array(it, (self.vocabulary,)).argmax()) for it in logits]


@contextmanager
def contexts(path: Path, threads: int, sequences: int = 1) -> Iterator[list[Context]]:
    """With flash attention and without, since either can be the faster."""
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    both = [Context(model, threads, sequences, flash) for flash in (True, False)]
    try:
        yield both
    finally:
        for context in both:
            context.close()
        llama.llama_model_free(model)


def version() -> str:
    features = llama.llama_print_system_info().decode()
    names = {"AVX512": "AVX-512", "AVX2": "AVX2", "MATMUL_INT8": "i8mm", "DOTPROD": "dotprod"}
    if not (vectors := next((names[it] for it in names if f"{it} = 1" in features), None)):
        sys.exit("llama.cpp lacks this CPU's vectors, so it is no fair peer; build it with pip")
    return f"llama-cpp-python {llama.__version__}, built for this CPU ({vectors})"
