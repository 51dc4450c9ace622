"""Giving a tangent its primal's place on a mesh of devices."""

from typing import Any

import jax

from chainrax._support.jax_internals import vary
from chainrax.rules._errors import RuleError


def place(
    tangent: Any, primal: Any, summable: frozenset[Any], where: str, path: str
) -> Any:
    """Sum or spread `tangent` over devices until its type is that of `primal`.

    A replicated weight that met sharded data has one cotangent on each device, and
    their sum is its gradient. `summable` holds the axes for which that is so.
    """
    have, want = jax.typeof(tangent), jax.typeof(primal)
    if extra := have.mat.varying - want.mat.varying:
        if not extra <= summable:
            raise RuleError(
                f"{where}: the tangent for {path} differs between the devices along "
                f"{sorted(extra, key=str)}, but the primal does not. Combine it with "
                "jax.lax.psum.",
                path=path,
            )
        tangent = jax.lax.psum(tangent, tuple(sorted(extra, key=str)))
    tangent = vary(tangent, want.mat.varying)
    if want.sharding.mesh.explicit_axes and have.sharding != want.sharding:
        return jax.sharding.reshard(tangent, want.sharding)
    return tangent
