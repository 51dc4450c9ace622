"""The one rule for dtypes: a layer computes in the dtype of its parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from chainrax._support.leaves import Leaf, PyTree, is_array, is_inexact
from chainrax._support.messages import describe
from chainrax._support.parameters import is_interpolant
from chainrax.layers._base.layer_path import current_path, locate


def parameter_dtype(dtype: DTypeLike, where: str) -> jnp.dtype:
    """Check a dtype that a user asks parameters to have."""
    try:
        wanted = jnp.dtype(jnp.result_type(float) if dtype is float else dtype)
    except TypeError:
        wanted = None
    if wanted is None or not jnp.issubdtype(wanted, jnp.inexact):
        raise TypeError(
            f"{where}: dtype must be a float type such as float32, but is "
            f"{describe(dtype) if wanted is None else wanted}."
        )
    if jax.dtypes.canonicalize_dtype(wanted) != wanted:
        raise TypeError(
            f"{where}: {wanted} needs JAX's 64-bit mode, which is off. Call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    return wanted


def is_float_array(leaf: Leaf) -> bool:
    return is_array(leaf) and is_inexact(leaf)


def float_dtypes(tree: PyTree) -> set[jnp.dtype]:
    """The dtypes that JAX gives the float and complex arrays of `tree`."""
    leaves = filter(is_float_array, jax.tree.leaves(tree))
    return {jnp.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves}


def convert(
    layer: Any, x: ArrayLike, dtype: jnp.dtype, what: str = "input"
) -> jax.Array:
    """Give `x` the dtype in which `layer` computes; in a strict Chain, demand it."""
    x = jnp.asarray(x)
    if x.dtype == dtype:
        return x
    if jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(
            f"{locate(layer)}: the {what} is {x.dtype}, but the layer computes in "
            f"{dtype} and would drop the imaginary part. Give it complex parameters, "
            f"or a real {what}."
        )
    if current_path().strict:
        raise TypeError(
            f"{locate(layer)}: the {what} is {x.dtype}, but the layer computes in "
            f"{dtype}, and the Chain is strict. Convert the {what} with "
            f".astype(jnp.{dtype}), or the model with layers.astype."
        )
    return x.astype(dtype)


def match_inputs(layer: Any, name: str, x: PyTree) -> PyTree:
    """Give the float arrays in `x` the precision of the parameters of any layer.

    Integers pass, since they may be indices. Where the parameters differ among
    themselves, an input that matches none of them takes the widest. An interpolant has
    no say: its input is a coordinate, which needs more digits than its values do.
    """
    leaves = [x for x in jax.tree.leaves(layer, is_interpolant) if is_array(x)]
    precisions = {jnp.finfo(dtype).dtype for dtype in float_dtypes(leaves)}
    if not precisions:
        return x
    widest = max(precisions, key=lambda dtype: (dtype.itemsize, dtype.name))

    def match(leaf: Leaf) -> Any:
        if (
            not is_float_array(leaf)
            or jnp.finfo(jnp.result_type(leaf)).dtype in precisions
        ):
            return leaf
        if jnp.iscomplexobj(leaf):
            wide = jnp.complex128 if widest.itemsize == 8 else jnp.complex64
            return convert(name, leaf, jnp.dtype(wide))
        return convert(name, leaf, widest)

    return jax.tree.map(match, x)
