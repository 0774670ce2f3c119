"""The files that the guides to training and jobs name, beyond the common samples."""

import gzip
import os
import struct
from pathlib import Path

import numpy as np
from PIL import Image


def write_idx(path, array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    Path(path).write_bytes(gzip.compress(header + array.tobytes()))


def training():
    """A small stand-in for Fashion-MNIST: the label is the number of the bright row."""
    labels = np.arange(200, dtype=np.uint8) % 10
    images = np.zeros((len(labels), 28, 28), np.uint8)
    images[np.arange(len(labels)), labels] = 255
    for split in ("train", "t10k"):
        write_idx(f"{split}-images-idx3-ubyte.gz", images)
        write_idx(f"{split}-labels-idx1-ubyte.gz", labels)
    Image.fromarray(images[0]).save("shirt.png")


def zig_cache():
    """A guide runs in an empty home folder, where Zig would compile its C library again."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zig")
    return {"ZIG_GLOBAL_CACHE_DIR": os.environ.get("ZIG_GLOBAL_CACHE_DIR", str(cache))}


workers = training
jobs = programs = functions = zig_cache
