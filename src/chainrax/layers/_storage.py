"""Saving and loading a model's leaves."""

import contextlib
import enum
import io
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.leaves import Leaf, PyTree, is_array, is_numeric
from chainrax._support.messages import describe
from chainrax._support.parameters import is_interpolant
from chainrax._support.paths import leaf_names, leaf_paths
from chainrax.layers._base.file_format import Reader, write
from chainrax.layers._frozen import without_frozen

Tree = TypeVar("Tree")


def _is_stored(leaf: Leaf) -> bool:
    return is_array(leaf) or is_numeric(leaf)


def _is_key(leaf: Leaf) -> bool:
    return is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _by_path(model: PyTree) -> dict[str, Any]:
    """Freezing does not change a path, so it may differ between saving and loading."""
    thawed = without_frozen(model)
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
    return array.astype(_native(array.dtype), order="C", copy=False)


def _native(dtype: Any) -> Any:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def save(path: str | os.PathLike[str], model: PyTree) -> None:
    """Write the arrays and numbers of any pytree to a file, atomically.

    Constants and functions are not stored: `load` takes those from a model that the
    same code has built.

    Raises:
        TypeError: For a leaf that would be lost, such as a non-pytree object.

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
    with _replacing(path) as file:
        write(file, leaves, _names(model, by_path))


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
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
            yield file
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
            `jax.eval_shape` will do. Each array gets the sharding that it has here.
            It comes back as a NumPy array if it is one here, or if JAX would cut it
            from 64 bits to 32.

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
    where, wanted = f"load: {path}", _by_path(like)
    with open(path, "rb") as file:
        reader = Reader(where, file if file.seekable() else io.BytesIO(file.read()))
        _check_structure(where, reader, like, wanted)
        leaves, axes = [], _interpolant_axes(like)
        for name, leaf in wanted.items():
            if _is_stored(leaf):
                array = reader.read(name)
                if id(leaf) in axes and array.itemsize < leaf.dtype.itemsize:
                    array = array.astype(leaf.dtype)
                leaf = _restore(f"{where}: {name}", array, leaf)
            leaves.append(leaf)
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _interpolant_axes(like: PyTree) -> set[int]:
    """The ids of origins and spacings, which older files hold in the data's dtype."""
    splines = filter(is_interpolant, jax.tree.leaves(like, is_interpolant))
    return {id(x) for s in splines for x in (s.origin, s.spacing) if is_array(x)}


def _check_structure(
    where: str, reader: Reader, like: PyTree, wanted: dict[str, Leaf]
) -> None:
    stored, stored_names = reader.paths, reader.names
    for name, place in _names(like, wanted).items():
        if stored_names.get(name, place) != place:
            raise ValueError(
                f"{where} has another structure: {name} is {stored_names[name]} in the "
                f"file, but {place} in the model. Order the Chain as it was saved."
            )
    names = [name for name, leaf in wanted.items() if _is_stored(leaf)]
    missing = [name for name in names if name not in stored]
    extra = sorted(stored - set(names))
    if missing or extra:
        problems = [f"it has no {name}" for name in missing[:1]]
        problems += [f"it has {name}, which the model lacks" for name in extra[:1]]
        raise ValueError(
            f"{where} has another structure: {', and '.join(problems)}. Build the "
            "model as it was when it was saved."
        )


def _check_path(where: str, path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"{where} expects a path first, but got a {type(path).__name__}. The order "
            f"is {where}(path, model)."
        )


def _restore(where: str, array: np.ndarray, like: Leaf) -> Leaf:
    """The stored `array` as the same kind of leaf as `like`."""
    is_number = not is_array(like) or _was_number(array, like)
    expected = like if is_array(like) else np.asarray(like)
    if _is_key(like):
        expected = jax.eval_shape(jax.random.key_data, like)
    if array.shape != expected.shape or (
        not is_number and array.dtype != _native(expected.dtype)
    ):
        raise ValueError(
            f"{where} has shape {array.shape} and dtype {array.dtype} in the file, but "
            f"shape {expected.shape} and dtype {expected.dtype} in the model. Build "
            "it as it was saved; layers.astype converts a dtype."
        )
    if is_number:
        return array.item()
    if isinstance(like, np.ndarray | np.generic):
        return array
    sharding = _sharding(where, like)
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        if sharding is None:
            return array
        raise ValueError(
            f"{where} is {array.dtype}, which JAX would cut to 32 bits on a device. "
            'Call jax.config.update("jax_enable_x64", True) first, or give it no '
            "sharding, to get a NumPy array."
        )
    if _is_key(like):
        key = jax.random.wrap_key_data(jnp.asarray(array), dtype=like.dtype)
        return jax.device_put(key, sharding)
    # Waiting frees each array on the host before the next is read.
    return jax.block_until_ready(jax.device_put(array, sharding))


def _was_number(array: np.ndarray, like: Leaf) -> bool:
    """Whether a Python number was saved, of which tracing has made `like`."""
    return (
        getattr(like, "weak_type", False)
        and array.ndim == 0
        and array.dtype != like.dtype
        and array.dtype == np.asarray(np.zeros((), like.dtype).item()).dtype
    )


def _sharding(where: str, like: Leaf) -> jax.sharding.Sharding | None:
    """Where `like` asks to be, or None if it leaves that to JAX."""
    sharding = like.sharding
    if isinstance(like, jax.Array):
        return sharding if like.committed or sharding.num_devices > 1 else None
    mesh = getattr(sharding, "mesh", None)
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return sharding
    # `jax.eval_shape` gives the axes of a mesh, but not its devices.
    current = jax.sharding.get_mesh()
    if not current.empty and current.abstract_mesh == mesh:
        return sharding.update(mesh=current)
    if any(sharding.spec):
        raise ValueError(
            f"{where} should be sharded as {sharding.spec} on {mesh}, which has no "
            "devices. Call load inside `with jax.set_mesh(mesh):`."
        )
    return None
