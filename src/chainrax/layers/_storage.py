"""Saving and loading a model's leaves."""

import enum
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.leaves import Leaf, PyTree, is_array, is_numeric
from chainrax._support.messages import describe
from chainrax._support.paths import leaf_names, leaf_paths
from chainrax.layers._file_format import Content, decode, encode
from chainrax.layers._frozen import unfreeze

Tree = TypeVar("Tree")


def _is_stored(leaf: Leaf) -> bool:
    return is_array(leaf) or is_numeric(leaf)


def _is_key(leaf: Leaf) -> bool:
    return is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _by_path(model: PyTree) -> dict[str, Any]:
    """Freezing does not change a path, so it may differ between saving and loading."""
    thawed = unfreeze(model)
    return dict(zip(leaf_paths(thawed, "model"), jax.tree.leaves(thawed), strict=True))


def _names(model: PyTree, paths: Iterable[str]) -> dict[str, str]:
    pairs = zip(leaf_names(model, "model"), paths, strict=True)
    # The name of a leaf in a box is only the start of its path.
    return {name: path for name, path in pairs if not path.startswith(name)}


def _to_host(path: str, leaf: Leaf) -> np.ndarray:
    """A leaf as an array that `load` is sure to read."""
    if _is_key(leaf):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf if _is_stored(leaf) else None)
    if not (jnp.issubdtype(array.dtype, np.number) or array.dtype == bool):
        raise TypeError(
            f"save: expected a pytree of arrays, but {path} is {describe(leaf)}, which "
            "cannot be stored. Make it an array or a pytree, or leave it out."
        )
    return array.astype(_native(array.dtype), copy=False)


def _native(dtype: Any) -> Any:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def save(path: str | os.PathLike[str], model: PyTree) -> None:
    """Write the arrays and numbers of any pytree to a file, atomically.

    Constants and functions are not stored: `load` takes those from a model that the
    same code has built.

    Raises:
        TypeError: For a leaf that would be lost, such as an object that is no pytree.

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
    by_path = _by_path(model)
    leaves = {
        name: _to_host(name, leaf)
        for name, leaf in by_path.items()
        if not (callable(leaf) or isinstance(leaf, str | enum.Enum | np.dtype))
        or _is_stored(leaf)
    }
    if not leaves:
        raise TypeError(
            f"save: expected a pytree of arrays, but got {describe(model)} with none."
        )
    _write_atomically(path, encode(Content(leaves, _names(model, by_path))))


def _write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"save: the folder of {path} does not exist. Create it."
        )
    if target.is_dir():
        raise IsADirectoryError(f"save: {path} is a folder. Name a file inside it.")
    partial = target.with_name(f".{target.name[:32]}.{secrets.token_hex(4)}.partial")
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

    Examples:
        >>> import jax, pathlib, tempfile
        >>> from chainrax.layers import Dense, load, save
        >>> build = lambda: Dense.init(3, 2, key=jax.random.key(0))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(file := pathlib.Path(folder, "model.msgpack"), build())
        ...     load(file, jax.eval_shape(build))
        Dense(weight=float32[3,2], bias=float32[2])  # 8 parameters
    """
    _check_path("load", path)
    where = f"load: {path}"
    stored, stored_names = decode(where, Path(path).read_bytes())
    wanted = _by_path(like)
    for name, place in _names(like, wanted).items():
        if stored_names.get(name, place) != place:
            raise ValueError(
                f"{where} has another structure: {name} is {stored_names[name]} in the "
                f"file, but {place} in the model. Order the Chain as it was saved."
            )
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


def _restore(where: str, array: np.ndarray, like: PyTree) -> Any:
    has_dtype = is_array(like)
    expected = like if has_dtype else np.asarray(like)
    if _is_key(like):
        expected = jax.eval_shape(jax.random.key_data, like)
    if array.shape != expected.shape or (
        has_dtype and array.dtype != _native(expected.dtype)
    ):
        raise ValueError(
            f"{where} has shape {array.shape} and dtype {array.dtype} in the file, but "
            f"shape {expected.shape} and dtype {expected.dtype} in the model. Build "
            "it as it was saved; layers.astype converts a dtype."
        )
    if not has_dtype:
        return array.item()
    if isinstance(like, np.ndarray | np.generic):
        return array.copy()
    if _is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(array), dtype=like.dtype)
    is_placed = isinstance(like, jax.Array) and like.committed
    return jax.device_put(array, like.sharding) if is_placed else jnp.asarray(array)
