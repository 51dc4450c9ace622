"""An array or a number on its way into a file, and back as the kind that it was."""

import enum

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals.traces import is_tracer, weakly_typed
from chainrax._support.leaves import Leaf, is_array, is_numeric
from chainrax._support.messages import describe
from chainrax.layers._files.file_format import Unread


def is_stored(leaf: Leaf) -> bool:
    """Whether `leaf` goes into a file as an array."""
    return is_array(leaf) or is_numeric(leaf)


def is_key(leaf: Leaf) -> bool:
    """Whether `leaf` is an array of typed random keys."""
    return is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def has_numbers(dtype: np.dtype) -> bool:
    """Whether a file can hold an array of this dtype."""
    return jnp.issubdtype(dtype, np.number) or dtype == np.bool_


def is_weak(leaf: Leaf) -> bool:
    """Whether `leaf` takes the precision of what it meets, as a Python float does."""
    return getattr(leaf, "weak_type", False) if is_array(leaf) else is_numeric(leaf)


def to_host(path: str, leaf: Leaf) -> np.ndarray:
    """A leaf as an array that `load` is sure to read."""
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        raise TypeError(
            f"save: {path} is a masked array, whose mask would be lost. Store its "
            "data and its mask as two arrays."
        )
    if is_key(leaf):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf if is_stored(leaf) else None)
    if not has_numbers(array.dtype):
        raise TypeError(
            f"save: expected a pytree of arrays, but {path} is {describe(leaf)}, which "
            "cannot be stored. Make it an array or a pytree, or leave it out."
        )
    return array.astype(_native(array.dtype), order="C", copy=False)


def _native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def stored_type(like: Leaf) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype that `like` would have in a file."""
    if is_key(like):
        described = jax.ShapeDtypeStruct(like.shape, like.dtype)
        like = jax.eval_shape(jax.random.key_data, described)
    elif not is_array(like):
        like = np.asarray(like)
    return like.shape, _native(like.dtype)


def check_fit(where: str, stored: Unread, like: Leaf) -> None:
    """Refuse an array that cannot take the place of `like`."""
    shape, dtype = stored_type(like)
    any_dtype = _is_number(stored, like) and has_numbers(stored.dtype)
    if stored.shape != shape or not (any_dtype or stored.dtype == dtype):
        raise ValueError(
            f"{where} has shape {stored.shape} and dtype {stored.dtype} in the file, "
            f"but shape {shape} and dtype {dtype} in the model. Build it as it was "
            "saved; layers.astype converts a dtype."
        )


def _is_number(stored: Unread | np.ndarray, like: Leaf) -> bool:
    """Whether `like` is a Python number, or what tracing has made of the saved one."""
    return not is_array(like) or (
        is_weak(like)
        and stored.shape == ()
        and stored.dtype != like.dtype
        and stored.dtype == np.asarray(np.zeros((), like.dtype).item()).dtype
    )


def restore(where: str, array: np.ndarray, like: Leaf, *, weak: bool | None) -> Leaf:
    """A stored `array` that fits, as the same kind of leaf as `like`.

    `weak` says what the saved leaf was, or is None if the file does not tell.
    """
    if isinstance(like, enum.Enum):
        try:
            return type(like)(array.item())
        except ValueError as error:
            raise ValueError(f"{where} does not fit: {error}.") from None
    if _is_number(array, like):
        # As a Python number, a float32 would give way to a bfloat16 that it meets.
        is_strong = weak is False and jnp.issubdtype(array.dtype, jnp.inexact)
        return array[()] if is_strong else array.item()
    is_wide = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
    if isinstance(like, np.ndarray | np.generic) and (is_wide or not weak):
        return array
    sharding = _sharding(where, like)
    if is_wide:
        if sharding is None:
            return array
        raise ValueError(
            f"{where} is {array.dtype}, which JAX would cut to 32 bits on a device. "
            'Call jax.config.update("jax_enable_x64", True) first, or give it no '
            "sharding, to get a NumPy array."
        )
    if is_key(like):
        key = jax.random.wrap_key_data(jnp.asarray(array), dtype=like.dtype)
        return jax.device_put(key, sharding)
    weak = is_weak(like) if weak is None else weak
    placed = jax.device_put(weakly_typed(array) if weak else array, sharding)
    # Waiting frees each array on the host before the next is read.
    return jax.block_until_ready(placed)


def _sharding(where: str, like: Leaf) -> jax.sharding.Sharding | None:
    """Where `like` asks to be, or None if it leaves that to JAX."""
    if is_tracer(like) or isinstance(like, np.ndarray | np.generic):
        return None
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
