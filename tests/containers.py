"""Reads a file that is sealed with AES-256-GCM, by the specification in docs/formats.md alone."""

import hashlib
import struct
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


class Container(NamedTuple):
    kind: int
    digest: str
    description: bytes
    sections: list[bytes]


def read_container(path, key):
    data = Path(path).read_bytes()
    master = bytes.fromhex(Path(key).read_text().split(":")[1])
    fields = struct.unpack("<8sHBBIQQQ32s16s8s", data[:96])
    *constants, kind, chunk_len, index_len, chunks, file_len, salt, key_check, checksum = fields
    assert constants == [b"CLOISTER", 1, 2] and file_len == len(data)
    assert checksum == hashlib.sha256(data[:88]).digest()[:8]

    def derive(label):
        return HKDF(SHA256(), 32, salt, b"cloister/sealed/v1/" + label).derive(master)

    assert key_check == derive(b"key-check")[:16]
    cipher, position, number = AESGCM(derive(b"aes-256-gcm")), 96, 0

    def read(length):
        nonlocal position, number
        plain = bytearray()
        while len(plain) < length:
            end = position + min(chunk_len, length - len(plain)) + 16
            plain += cipher.decrypt(number.to_bytes(12, "little"), data[position:end], data[:96])
            position, number = end, number + 1
        return bytes(plain)

    index = read(index_len)
    digest = hashlib.sha256(data[:position]).hexdigest()
    [count] = struct.unpack_from("<Q", index)
    sections = [read(length) for length in struct.unpack_from(f"<{count}Q", index, 8)]
    assert (position, number) == (file_len, chunks)
    return Container(kind, digest, index[8 + 8 * count :], sections)
