"""The bytes of a saved model.

Format 1 is one MessagePack map of `flax.serialization`. It has "format": "chainrax",
"version": 1, "leaves" (each leaf's path to its array) and "checksums" (each path to the
CRC-32 of that array's bytes). It may have "names": for each leaf under a named entry of
a Chain, its path by those names to its path in "leaves".
"""

import zlib
from typing import Any, NamedTuple

import numpy as np
from flax import serialization

_VERSION = 1


class Content(NamedTuple):
    """What a file holds."""

    leaves: dict[str, np.ndarray]
    names: dict[str, str]


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def encode(content: Content) -> bytes:
    """The newest format."""
    checksums = {path: _checksum(array) for path, array in content.leaves.items()}
    file = {
        "format": "chainrax",
        "version": _VERSION,
        "leaves": content.leaves,
        "checksums": checksums,
    }
    return serialization.msgpack_serialize(
        file | {"names": content.names} if content.names else file
    )


def decode(where: str, data: bytes) -> Content:
    """Any format so far."""
    try:
        file: Any = serialization.msgpack_restore(data)
        version = int(file["version"]) if file["format"] == "chainrax" else 0
        if version == 1:
            content, checksums = (
                Content(file["leaves"], dict(file.get("names", {}))),
                file["checksums"],
            )
            damaged = [
                path
                for path in {**content.leaves, **checksums}
                if _checksum(content.leaves[path]) != checksums[path]
            ]
    except Exception:
        version = 0
    if version < 1:
        raise ValueError(
            f"{where} is cut off, damaged, or was not written by chainrax's save. Use "
            "another copy."
        )
    if version > _VERSION:
        raise ValueError(
            f"{where} has format version {version}, but this chainrax reads up to "
            f"{_VERSION}. Upgrade chainrax."
        )
    if damaged:
        raise ValueError(f"{where} is damaged at {damaged[0]}. Use another copy.")
    return content
