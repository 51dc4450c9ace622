"""The bytes of a saved model.

A file is one MessagePack map of `flax.serialization`. In format 1 it has "format":
"chainrax", "version": 1, "leaves" (each leaf's path to its array) and "checksums" (each
path to the CRC-32 of that array's bytes). It may have "names": for each leaf under a
named entry of a Chain, its path by those names to its path in "leaves".

Format 2 adds "extras", a second map of arrays with entries in "checksums". Its "notes"
are the bytes of a JSON object, which takes over "names". The others are the arrays that
the model holds outside its leaves.

Flax copies an array several times on its way to bytes and back. So large arrays are
streamed here, in the very bytes that Flax would write, and Flax writes the small ones.
"""

import contextlib
import json
import math
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import msgpack  # type: ignore[import-untyped]
import numpy as np
from flax import serialization

_VERSION = 2
# Flax writes an array as extension 1, which holds the list [shape, dtype, bytes].
# From 64 KiB on, the extension and the bytes start with these headers.
_LARGE = 2**16
_EXTENSION, _EXTENSION_32 = struct.Struct(">BIB"), 0xC9
_BYTES, _BYTES_32 = struct.Struct(">BI"), 0xC6
# By a value's first byte, how many of the next ones hold its length.
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4} | dict.fromkeys(range(0xD4, 0xD9), 0)
_BINARIES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_MAPS = (*range(0x80, 0x90), 0xDE, 0xDF)
# Flax cuts an array that is too large for MessagePack into flat chunks, under this key.
_CHUNKED = "__msgpack_chunked_array__"
# JAX's CPU back end takes over memory that is aligned like this, without a copy.
_ALIGNMENT = 64


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(_bytes_of(array).data)


def write(
    file: BinaryIO,
    leaves: Mapping[str, np.ndarray],
    extras: Mapping[str, np.ndarray],
    notes: Mapping[str, object],
) -> None:
    """Write the newest format. The arrays must be contiguous."""
    text = json.dumps(notes, separators=(",", ":")).encode()
    extras = {**extras, "notes": np.frombuffer(text, np.uint8)}
    arrays = {**leaves, **extras}
    content = {
        "checksums": {name: _checksum(arrays[name]) for name in sorted(arrays)},
        "extras": {name: _chunked(extras[name]) for name in sorted(extras)},
        "format": "chainrax",
        "leaves": {path: _chunked(leaves[path]) for path in sorted(leaves)},
        "version": _VERSION,
    }
    _write_value(file, content)


def _chunked(array: np.ndarray) -> np.ndarray | dict[str, object]:
    if array.nbytes <= serialization.MAX_CHUNK_SIZE:
        return array
    size = serialization.MAX_CHUNK_SIZE // array.itemsize
    chunks = np.split(array.reshape(-1), range(size, array.size, size))
    return {
        _CHUNKED: True,
        "shape": {str(k): length for k, length in enumerate(array.shape)},
        "chunks": {str(k): chunk for k, chunk in enumerate(chunks)},
    }


def _write_value(file: BinaryIO, value: object) -> None:
    if isinstance(value, dict):
        file.write(msgpack.Packer().pack_map_header(len(value)))
        for key, item in value.items():
            file.write(msgpack.packb(key))
            _write_value(file, item)
    elif isinstance(value, np.ndarray) and value.nbytes >= _LARGE:
        start = msgpack.Packer().pack_array_header(3)
        start += msgpack.packb(value.shape) + msgpack.packb(value.dtype.name)
        start += _BYTES.pack(_BYTES_32, value.nbytes)
        file.write(_EXTENSION.pack(_EXTENSION_32, len(start) + value.nbytes, 1) + start)
        file.write(_bytes_of(value).data)
    else:
        file.write(serialization.msgpack_serialize(value))


class Unread(NamedTuple):
    """An array that is still in the file, in pieces given by their offset and size."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: tuple[tuple[int, int], ...]


class Reader:
    """Reads any format so far: first the table of contents, then one array at a time.

    No length in the file is trusted, so a damaged one costs neither time nor memory.

    Attributes:
        leaves: The stored leaves, by their paths.
        extras: The other arrays.
        notes: What was given to `write`. Format 1 has at most "names".
    """

    def __init__(self, where: str, file: BinaryIO) -> None:
        self._where, self._file = where, file
        self._size = file.seek(0, os.SEEK_END)
        file.seek(0)
        fault = "is cut off, damaged, or was not written by chainrax's save"
        with self._blaming(fault):
            content = self._value()
            self.version = int(content["version"])
            _expect(content["format"] == "chainrax" and self.version >= 1)
            _expect(file.tell() == self._size)
        if self.version > _VERSION:
            raise ValueError(
                f"{where} has format version {self.version}, but this chainrax reads "
                f"up to {_VERSION}. Upgrade chainrax."
            )
        with self._blaming(fault):
            self.leaves = _table(content["leaves"])
            self.extras = _table(content["extras"]) if self.version > 1 else {}
            self._checksums = content["checksums"]
            _expect(self.leaves.keys() | self.extras.keys() == self._checksums.keys())
            self.notes: dict[str, Any] = (
                json.loads(self.read("notes").tobytes())
                if self.version > 1
                else {"names": dict(content.get("names", {}))}
            )

    def read(self, name: str) -> np.ndarray:
        """One array, in memory of its own, after comparing its checksum."""
        with self._blaming(f"is damaged at {name}"):
            shape, dtype, pieces = self.leaves.get(name) or self.extras[name]
            total = sum(size for _, size in pieces)
            memory = np.empty(total + _ALIGNMENT, np.uint8)
            data = rest = memory[-memory.ctypes.data % _ALIGNMENT :][:total]
            for offset, size in pieces:
                self._file.seek(offset)
                self._file.readinto(rest[:size])  # type: ignore[attr-defined]
                rest = rest[size:]
            _expect(_checksum(data) == self._checksums[name])
            return data.view(dtype).reshape(shape)

    @contextlib.contextmanager
    def _blaming(self, fault: str) -> Iterator[None]:
        """Damage can raise anything. A lack of memory, or a failing disk, is none."""
        try:
            yield
        except (MemoryError, OSError):
            raise
        except Exception as error:
            raise ValueError(f"{self._where} {fault}. Use another copy.") from error

    def _value(self) -> Any:
        kind = self._file.read(1)[0]
        if kind in _EXTENSIONS:
            return self._array(kind)
        if kind in _MAPS:
            return self._map(
                kind & 0x0F if kind < 0x90 else self._length(2 << kind % 2)
            )
        self._file.seek(-1, os.SEEK_CUR)
        return self._small_value()

    def _map(self, count: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _ in range(count):
            # The numbers of an array do not pass this for long, whatever the count.
            key = self._small_value()
            _expect(isinstance(key, str) and key not in found)
            found[key] = self._value()
        return found

    def _array(self, kind: int) -> Unread:
        """Step over an array."""
        width = _EXTENSIONS[kind]
        length = self._length(width) if width else 1 << kind - 0xD4
        end = self._file.tell() + 1 + length
        _expect(self._file.read(2) == b"\x01\x93")  # extension 1, and a list of three
        shape, dtype = tuple(self._small_value()), np.dtype(self._small_value())
        size = self._length(_BINARIES[self._file.read(1)[0]])
        offset = self._file.tell()
        _expect(all(type(length) is int and length >= 0 for length in shape))
        _expect(size == math.prod(shape) * dtype.itemsize == end - offset)
        _expect(self._file.seek(end) <= self._size)
        return Unread(shape, dtype, ((offset, size),))

    def _length(self, width: int) -> int:
        return int.from_bytes(self._file.read(width))

    def _small_value(self) -> Any:
        """A number, a string or a shape."""
        start = self._file.tell()
        for limit in 256, _LARGE:
            unpacker = msgpack.Unpacker(max_buffer_size=_LARGE, read_size=limit)
            unpacker.feed(self._file.read(limit))
            for value in unpacker:
                self._file.seek(start + unpacker.tell())
                return value
            self._file.seek(start)
        raise ValueError("A value has no end.")


def _table(arrays: Mapping[str, Unread | dict[str, Any]]) -> dict[str, Unread]:
    return {name: _joined(array) for name, array in arrays.items()}


def _joined(array: Unread | dict[str, Any]) -> Unread:
    if isinstance(array, Unread):
        return array
    chunks = list(array["chunks"].values())
    pieces = tuple(piece for chunk in chunks for piece in chunk.pieces)
    return Unread(tuple(array["shape"].values()), chunks[0].dtype, pieces)


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError("The file contradicts itself.")
