"""The mesh and the named axes around some traced code, to be set up again later."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import AxisType, Mesh

from chainrax._support.jax_internals.jaxprs import Aval
from chainrax._support.jax_internals.meshes import vary

Function = Callable[[Sequence[Any]], list[Any]]


class Surroundings:
    """Those of the caller, which takes arrays of the types `avals`."""

    def __init__(self, avals: Sequence[Aval]) -> None:
        self._avals = avals
        meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in avals)]
        self._mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        names = core.unsafe_get_axis_names_DO_NOT_USE()
        own = [name for name in names if name not in self._mesh.axis_names]
        self._mapped = {name: jax.lax.axis_size(name) for name in own}

    @property
    def has_members(self) -> bool:
        """Whether the code is one of several that may talk to each other."""
        return bool(self._mapped or self._mesh.manual_axes)

    @functools.cached_property
    def _devices(self) -> Mesh:
        shape, kinds = self._mesh.axis_sizes, self._mesh.axis_types
        devices = np.array(jax.devices()[: math.prod(shape)]).reshape(shape)
        kinds = tuple(AxisType.Auto if x is AxisType.Manual else x for x in kinds)
        return Mesh(devices, self._mesh.axis_names, kinds)

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """In which to trace and run what `around` returns."""
        is_needed = self._mesh.explicit_axes
        return jax.set_mesh(self._devices) if is_needed else contextlib.nullcontext()

    def around(self, function: Function) -> Function:
        """A function of plain arrays. Each member gets the same, and returns a row."""

        def placed(arrays: Sequence[Any]) -> list[Any]:
            if self._mesh.explicit_axes:
                specs = [aval.sharding.spec for aval in self._avals]
                arrays = list(map(jax.sharding.reshard, arrays, specs))
            axes = [aval.mat.varying for aval in self._avals]
            return function(
                [vary(x, y) if y else x for x, y in zip(arrays, axes, strict=True)]
            )

        wrapped: Function = placed
        for name, size in self._mapped.items():
            wrapped = jax.vmap(wrapped, None, axis_name=name, axis_size=size)
        if not (manual := self._mesh.manual_axes):
            return wrapped
        is_typed = any(aval.mat.varying for aval in self._avals)

        def rows(arrays: Sequence[Any]) -> list[Any]:
            results = [result[None] for result in wrapped(arrays)]
            return (
                [vary(x, frozenset(manual)) for x in results] if is_typed else results
            )

        return jax.shard_map(
            rows,
            mesh=self._devices,
            in_specs=jax.P(),
            out_specs=jax.P(manual),
            axis_names=set(manual),
            check_vma=is_typed,
        )
