"""Converting a model to another precision."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from chainrax._support.leaves import Leaf
from chainrax.layers._base.dtypes import is_float_array, parameter_dtype

Tree = TypeVar("Tree")


def astype(model: Tree, dtype: DTypeLike) -> Tree:
    """Convert every float array of a model to `dtype`.

    Integer, boolean and key arrays stay as they are. Complex arrays stay complex,
    and follow the new precision.

    Raises:
        TypeError: If `dtype` is not a float type, or is 64 bits wide while JAX's
            64-bit mode is off.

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

    def convert(leaf: Leaf) -> Any:
        if not is_float_array(leaf):
            return leaf
        return jnp.asarray(leaf, complex_ if jnp.iscomplexobj(leaf) else real)

    return jax.tree.map(convert, model)
