"""Converting a model to another precision."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import Leaf
from chainrax._support.parameters import Keys, parameter_keys
from chainrax.layers._base.dtypes import is_float_array, parameter_dtype

Tree = TypeVar("Tree")


def astype(model: Tree, dtype: DTypeLike) -> Tree:
    """Convert a model's parameters to `dtype`, frozen ones included.

    Complex ones stay complex, and follow the new precision. All else stays as it is:
    integers, keys, running statistics, an optimizer's state and an interpolant's axes.

    Raises:
        TypeError: If `dtype` is not a float type, or is 64 bits wide while JAX's
            64-bit mode is off.
        ValueError: If a parameter is too large for `dtype`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from chainrax.layers import Dense, astype
        >>> astype(Dense.init(3, 2, key=jax.random.key(0)), jnp.bfloat16)
        Dense(weight=bfloat16[3,2], bias=bfloat16[2])  # 8 parameters
    """
    real = parameter_dtype(dtype, "astype")
    if not jnp.issubdtype(real, jnp.floating):
        raise TypeError(f"astype: dtype must be a real float type, but is {real}.")
    complex_ = jnp.complex128 if real.itemsize == 8 else jnp.complex64

    def convert(keys: Keys | None, leaf: Leaf) -> Leaf:
        if keys is None or not is_float_array(leaf):
            return leaf
        converted = jnp.asarray(leaf, complex_ if jnp.iscomplexobj(leaf) else real)
        if not is_tracer(converted) and _overflows(leaf, converted):
            raise ValueError(
                f"astype: model{jax.tree_util.keystr(keys)} has values that {real} "
                "would turn into infinity. Scale them down, or use bfloat16."
            )
        return converted

    leaves, treedef = jax.tree.flatten(model)
    paths = parameter_keys(model, frozen=True)
    return jax.tree.unflatten(treedef, map(convert, paths, leaves))


def _overflows(old: jax.Array, new: jax.Array) -> bool:
    # bfloat16 ends a little below float32, but no parameter lies in between.
    if jnp.finfo(new.dtype).maxexp >= jnp.finfo(old.dtype).maxexp:
        return False
    if not new.is_fully_addressable:
        return False
    return bool(np.isinf(new).sum() > np.isinf(old).sum())
