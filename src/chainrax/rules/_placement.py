"""Giving a tangent its primal's place on a mesh of devices."""

from collections.abc import Sequence
from typing import Any

import jax

from chainrax.rules._errors import RuleError


def varying_axes(avals: Sequence[Any]) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which any of the values differ."""
    return frozenset().union(*(aval.mat.varying for aval in avals))


def vary(value: Any, axes: frozenset[Any]) -> Any:
    """Mark `value` as differing along `axes`."""
    missing = axes - jax.typeof(value).mat.varying
    if not missing:
        return value
    return jax.lax.pcast(value, tuple(sorted(missing, key=str)), to="varying")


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
