"""Values that differ among the devices of a mesh."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import jax

from chainrax._support.jax_internals.jaxprs import Aval

MeshAxes: TypeAlias = frozenset[Hashable]


def varying_axes(avals: Iterable[Aval]) -> MeshAxes:
    """The axes of an enclosing `shard_map` along which any of the values differ."""
    return frozenset().union(*(aval.mat.varying for aval in avals))


def vary(value: Any, axes: MeshAxes) -> Any:
    """Mark `value` as differing along `axes`."""
    missing = axes - jax.typeof(value).mat.varying
    if not missing:
        return value
    # Sorted, so that equal calls make equal jaxprs.
    return jax.lax.pcast(value, tuple(sorted(missing, key=str)), to="varying")


def auto_sharded(function: Callable[..., Any], out_sharding: Any) -> Callable[..., Any]:
    """On an explicit mesh, leave the sharding inside `function` to the compiler."""
    meshes = [sharding.mesh for sharding in jax.tree.leaves(out_sharding)]
    if not meshes or not meshes[0].explicit_axes:
        return function

    def sharded(*operands: Any) -> Any:
        with jax.sharding.use_abstract_mesh(meshes[0]):
            return jax.sharding.auto_axes(
                function, axes=meshes[0].explicit_axes, out_sharding=out_sharding
            )(*operands)

    return sharded
