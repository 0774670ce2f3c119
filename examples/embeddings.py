"""Ranks texts by their meaning, with MiniLM's embeddings from an attested server.

python examples/embeddings.py URL TRUST_FILE QUERY TEXT...
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import cloister

# The host sees each request's size, so all texts are sent at one length.
TOKENS = 128


def embed(service: cloister.Service, tokenizer: Tokenizer, text: str) -> NDArray[np.float32]:
    tokens = tokenizer.encode(text)
    mask = np.array([tokens.attention_mask])
    inputs = {
        "input_ids": np.array([tokens.ids]),
        "attention_mask": mask,
        "token_type_ids": np.array([tokens.type_ids]),
    }
    states = service.infer("minilm", inputs)["last_hidden_state"]
    mean: NDArray[np.float32] = states[mask == 1].mean(axis=0)
    return mean / np.linalg.norm(mean)


def main() -> None:
    parser = argparse.ArgumentParser(description="Ranks texts by their likeness to a query.")
    for name in ("url", "trust", "query"):
        parser.add_argument(name)
    parser.add_argument("texts", nargs="+")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    with cloister.connect(arguments.url, arguments.trust) as service:
        query = embed(service, tokenizer, arguments.query)
        scores = [(embed(service, tokenizer, text) @ query, text) for text in arguments.texts]
    for score, text in sorted(scores, reverse=True):
        print(f"{score:5.2f}  {text}")


if __name__ == "__main__":
    main()
