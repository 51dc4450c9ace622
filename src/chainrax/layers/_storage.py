"""Saving and loading a model's leaves.

Format 1 is one MessagePack map of `flax.serialization`, with "format": "chainrax",
"version": 1, "leaves" (each leaf's path to its array) and "checksums" (each path to the
CRC-32 of that array's bytes). Random keys are stored as their `key_data`.
"""

import os
import secrets
import shutil
import zlib
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from chainrax.layers._frozen import unfreeze
from chainrax.layers._repr import array_type, is_array

Tree = TypeVar("Tree")

_VERSION = 1


def _is_stored(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float | complex)


def _is_key(leaf: Any) -> bool:
    return is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _by_path(model: Any) -> dict[str, Any]:
    """Freezing does not change a path, so it may differ between saving and loading."""
    leaves = jax.tree.leaves_with_path(unfreeze(model))
    return {"model" + jax.tree_util.keystr(path): leaf for path, leaf in leaves}


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Write the arrays and numbers of any pytree to a file, atomically.

    Constants and functions are not stored: `load` takes those from a model that the
    same code has built.

    Examples:
        >>> import jax, pathlib, tempfile
        >>> from chainrax.layers import Dense, load, save
        >>> trained, fresh = (Dense.init(3, 2, key=jax.random.key(k)) for k in (0, 1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(file := pathlib.Path(folder, "model.msgpack"), trained)
        ...     bool((load(file, fresh).weight == trained.weight).all())
        True
    """
    _check_path("save", path)
    leaves = {
        name: np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for name, leaf in _by_path(model).items()
        if _is_stored(leaf)
    }
    if not leaves or any(array.dtype == object for array in leaves.values()):
        raise TypeError(
            f"save: expected a pytree of arrays, but got a {type(model).__name__} with "
            "none, or with one that holds no numbers."
        )
    checksums = {name: _checksum(array) for name, array in leaves.items()}
    content = serialization.msgpack_serialize(
        {
            "format": "chainrax",
            "version": _VERSION,
            "leaves": leaves,
            "checksums": checksums,
        }
    )
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"save: the folder of {path} does not exist. Create it."
        )
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], like: Tree) -> Tree:
    """Read what `save` wrote into the structure of `like`. Nothing is unpickled.

    Args:
        path: The file.
        like: A model of the same structure, shapes and dtypes. One from
            `jax.eval_shape` will do.

    Raises:
        ValueError: If the file is damaged or does not fit, naming the file and leaf.
    """
    _check_path("load", path)
    where = f"load: {path}"
    stored, wanted = _read(where, Path(path).read_bytes()), _by_path(like)
    names = [name for name, leaf in wanted.items() if _is_stored(leaf)]
    missing = [name for name in names if name not in stored]
    extra = sorted(stored.keys() - set(names))
    if missing or extra:
        problems = [f"it has no {name}" for name in missing[:1]]
        problems += [f"the model has no place for its {name}" for name in extra[:1]]
        raise ValueError(
            f"{where} has another structure: {', and '.join(problems)}. Build the "
            "model as it was when it was saved."
        )
    leaves = [
        _restore(f"{where}: {name}", stored[name], leaf) if _is_stored(leaf) else leaf
        for name, leaf in wanted.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _check_path(where: str, path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"{where} expects a path first, but got a {type(path).__name__}. The order "
            f"is {where}(path, model)."
        )


def _read(where: str, content: bytes) -> dict[str, np.ndarray]:
    damaged = f"{where} is cut off, damaged, or was not written by chainrax's save"
    try:
        file: Any = serialization.msgpack_restore(content)
        kind, version = file["format"], file["version"]
        is_newer = kind == "chainrax" and version > _VERSION
        leaves, checksums = (
            ({}, {}) if is_newer else (file["leaves"], file["checksums"])
        )
        spoilt = [
            n for n in {**leaves, **checksums} if _checksum(leaves[n]) != checksums[n]
        ]
        is_ours = kind == "chainrax" and version >= 1
    except Exception:
        is_ours = False
    if not is_ours:
        raise ValueError(f"{damaged}. Use another copy.")
    if is_newer:
        raise ValueError(
            f"{where} has format version {version}, but this chainrax reads up to "
            f"{_VERSION}. Upgrade chainrax."
        )
    if spoilt:
        raise ValueError(f"{where} is damaged at {spoilt[0]}. Use another copy.")
    return leaves


def _restore(where: str, array: np.ndarray, like: Any) -> Any:
    expected = jax.eval_shape(jax.random.key_data, like) if _is_key(like) else like
    has_dtype = is_array(like)
    if array.shape != np.shape(expected) or (
        has_dtype and array.dtype != expected.dtype
    ):
        raise ValueError(
            f"{where} has shape {array.shape} ({array_type(array)}) in the file, but "
            f"shape {np.shape(expected)} "
            f"({array_type(expected if has_dtype else np.asarray(like))}) in the "
            "model. Build it as it was saved; layers.astype converts a dtype."
        )
    if not has_dtype:
        return array.item()
    if isinstance(like, np.ndarray | np.generic):
        return array.copy()
    if _is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(array), dtype=like.dtype)
    is_placed = isinstance(like, jax.Array) and like.committed
    return jax.device_put(array, like.sharding) if is_placed else jnp.asarray(array)
