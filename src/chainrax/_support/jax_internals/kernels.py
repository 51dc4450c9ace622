"""How JAX represents a Pallas kernel. No other file knows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from chainrax._support.jax_internals import jaxprs
from chainrax._support.jax_internals.jaxprs import Aval, Equation


def is_kernel(eqn: Equation) -> bool:
    """Whether the equation is a `pallas_call`."""
    return bool(eqn.primitive.name == "pallas_call")


def is_compiled(eqn: Equation) -> bool:
    """Whether the user's kernel runs on an accelerator, and not in an interpreter."""
    return not eqn.params["interpret"]


def rerun_kernel(
    eqn: Equation,
    values: Sequence[Any],
    run: Callable[..., list[Any]],
    new_dtype: Callable[[Aval], np.dtype],
) -> list[Any]:
    """Call the kernel with other dtypes, and `run(body, *refs)` in place of its body.

    The grid, the blocks and the aliases stay. Only Pallas's interpreter takes every
    dtype on every device, so the new call runs there.
    """

    def retyped(aval: Aval) -> Aval:
        if isinstance(aval, jax.ref.AbstractRef):
            return aval.update(inner_aval=retyped(aval.inner_aval))
        is_array = isinstance(aval, jax.core.ShapedArray)
        return aval.update(dtype=new_dtype(aval)) if is_array else aval

    def retyped_block(block: Any) -> Any:
        # The names of these fields change with JAX.
        names = [x.name for x in dataclasses.fields(block) if x.name.endswith("_aval")]
        return block.replace(**{x: retyped(getattr(block, x)) for x in names})

    grid, body = eqn.params["grid_mapping"], eqn.params["jaxpr"]
    with grid.trace_env():
        refs = [retyped(var.aval) for var in body.invars]
        new_body, captured = jaxprs.trace(lambda *x: run(body, *x), refs)
    if captured:
        raise NotImplementedError("A kernel can capture no array.")
    new_grid = grid.replace(
        block_mappings=tuple(map(retyped_block, grid.block_mappings)),
        scratch_avals=tuple(map(retyped, grid.scratch_avals)),
    )
    changed = {
        "jaxpr": new_body,
        "grid_mapping": new_grid,
        "out_avals": tuple(map(retyped, eqn.params["out_avals"])),
        "interpret": True,
    }
    return jaxprs.bind(eqn, values, {**eqn.params, **changed})
