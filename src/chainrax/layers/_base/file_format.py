"""The bytes of a saved model.

Format 1 is one MessagePack map of `flax.serialization`. It has "format": "chainrax",
"version": 1, "leaves" (each leaf's path to its array) and "checksums" (each path to the
CRC-32 of that array's bytes). It may have "names": for each leaf under a named entry of
a Chain, its path by those names to its path in "leaves".

Flax copies an array several times on its way to bytes and back. So large arrays are
streamed here, in the very bytes that Flax would write, and Flax does the small ones.
"""

import contextlib
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import msgpack  # type: ignore[import-untyped]
import numpy as np
from flax import serialization

_VERSION = 1
# Flax writes an array as extension 1, which holds the list [shape, dtype, bytes].
# From 64 KiB on, the extension and the bytes start with these headers.
_LARGE = 2**16
_EXTENSION, _EXTENSION_32 = struct.Struct(">BIB"), 0xC9
_BYTES, _BYTES_32 = struct.Struct(">BI"), 0xC6
_MAPS = (*range(0x80, 0x90), 0xDE, 0xDF)
# Flax cuts an array that is too large for MessagePack into flat chunks, under this key.
_CHUNKED = "__msgpack_chunked_array__"
# JAX's CPU back end takes over memory that is aligned like this, without a copy.
_ALIGNMENT = 64


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(_bytes_of(array).data)


def write(file: BinaryIO, leaves: dict[str, np.ndarray], names: dict[str, str]) -> None:
    """Write the newest format. The arrays must be contiguous."""
    content = {
        "checksums": {path: _checksum(leaves[path]) for path in sorted(leaves)},
        "format": "chainrax",
        "leaves": {path: _chunked(leaves[path]) for path in sorted(leaves)},
        **({"names": dict(sorted(names.items()))} if names else {}),
        "version": _VERSION,
    }
    _write_value(file, content)


def _chunked(array: np.ndarray) -> Any:
    if array.nbytes <= serialization.MAX_CHUNK_SIZE:
        return array
    size = serialization.MAX_CHUNK_SIZE // array.itemsize
    chunks = np.split(array.reshape(-1), range(size, array.size, size))
    return {
        _CHUNKED: True,
        "shape": {str(k): length for k, length in enumerate(array.shape)},
        "chunks": {str(k): chunk for k, chunk in enumerate(chunks)},
    }


def _write_value(file: BinaryIO, value: Any) -> None:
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


class _Unread(NamedTuple):
    """A large array, whose bytes start at `offset` in the file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int


class Reader:
    """Reads any format so far: first the table of contents, then one leaf at a time.

    Attributes:
        paths: Those of the stored leaves.
        names: For a path by a Chain's names, the same leaf's path in `paths`.
    """

    def __init__(self, where: str, file: BinaryIO) -> None:
        self._where, self._file = where, file
        self._size = file.seek(0, os.SEEK_END)
        file.seek(0)
        fault = "is cut off, damaged, or was not written by chainrax's save"
        with self._blaming(fault):
            content = self._value()
            version = int(content["version"])
            _expect(content["format"] == "chainrax" and version >= 1)
            _expect(file.tell() == self._size)
            if version == 1:
                self._leaves, self._checksums = content["leaves"], content["checksums"]
                self.paths: set[str] = set(self._leaves)
                self.names: dict[str, str] = dict(content.get("names", {}))
                _expect(self.paths == self._checksums.keys())
        if version > _VERSION:
            raise ValueError(
                f"{where} has format version {version}, but this chainrax reads up to "
                f"{_VERSION}. Upgrade chainrax."
            )

    def read(self, path: str) -> np.ndarray:
        """One leaf, in memory of its own, after comparing its checksum."""
        with self._blaming(f"is damaged at {path}"):
            leaf = self._leaves.pop(path)
            if isinstance(leaf, dict):
                shape, parts = tuple(leaf["shape"].values()), [*leaf["chunks"].values()]
            else:
                shape, parts = leaf.shape, [leaf]
            sizes = [math.prod(part.shape) * part.dtype.itemsize for part in parts]
            memory = np.empty(sum(sizes) + _ALIGNMENT, np.uint8)
            data = memory[-memory.ctypes.data % _ALIGNMENT :][: sum(sizes)]
            targets = np.split(data, np.cumsum(sizes[:-1], dtype=int))
            for part, target in zip(parts, targets, strict=True):
                if isinstance(part, _Unread):
                    self._file.seek(part.offset)
                    self._file.readinto(target)  # type: ignore[attr-defined]
                else:
                    target[:] = _bytes_of(part)
            _expect(_checksum(data) == self._checksums[path])
            return data.view(parts[0].dtype).reshape(shape)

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
        start = self._file.tell()
        kind = self._file.read(1)[0]
        self._file.seek(start)
        if kind in _MAPS:
            count = self._unpack(msgpack.Unpacker.read_map_header)
            return {self._value(): self._value() for _ in range(count)}
        if kind == _EXTENSION_32 and (array := self._large_array()):
            return array
        self._file.seek(start)
        self._unpack(msgpack.Unpacker.skip)
        length = self._file.tell() - start
        self._file.seek(start)
        return serialization.msgpack_restore(self._file.read(length))

    def _large_array(self) -> _Unread | None:
        """Step over one. None if only its header makes the extension large."""
        _, length, code = _EXTENSION.unpack(self._file.read(_EXTENSION.size))
        end = self._file.tell() + length
        _expect(code == 1 and self._unpack(msgpack.Unpacker.read_array_header) == 3)
        shape, dtype = tuple(self._value()), np.dtype(self._value())
        marker, size = _BYTES.unpack(self._file.read(_BYTES.size))
        if marker != _BYTES_32:
            return None
        offset = self._file.tell()
        _expect(size == math.prod(shape) * dtype.itemsize == end - offset)
        self._file.seek(end)
        return _Unread(shape, dtype, offset)

    def _unpack(self, method: Callable[[Any], Any]) -> Any:
        """Call a method of an `Unpacker`, and undo its reading ahead."""
        start = self._file.tell()
        unpacker = msgpack.Unpacker(self._file, read_size=256)
        value = method(unpacker)
        self._file.seek(start + unpacker.tell())
        return value


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError("The file contradicts itself.")
