"""A linear map whose transpose is given, as a JAX primitive.

Forward mode evaluates it and reverse mode transposes it, which lets one function have
a hand-written rule for each. Transposing a pullback twice would not do: it silently
drops hooks and whatever else is not linear.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from chainrax._support.jax_internals.jaxprs import Aval, AxisData
from chainrax._support.leaves import Leaf, replaced, total

T = TypeVar("T")
Map = Callable[[Sequence[jax.Array], Sequence[Leaf]], list[Leaf]]
"""Takes residuals, and tangents or cotangents."""


# Compared by identity, since JAX hashes a primitive's parameters.
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    """A map from input tangents to output tangents, at some residuals.

    Attributes:
        name: Shown in jaxprs.
        push: Takes the residuals and the input tangents. Not traced under `grad`.
        pull: Takes the residuals and the output cotangents. None stands for zero in
            both its cotangents and its result.
        residual_count: How many leading operands are residuals.
        out_avals: The types of the output tangents.
    """

    name: str
    push: Map
    pull: Map
    residual_count: int
    out_avals: tuple[Aval, ...]

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return _linear_p.bind(*operands, rule=self)

    def divide(self, operands: Sequence[T]) -> tuple[list[T], list[T]]:
        """The residuals and the tangents."""
        count = self.residual_count
        return list(operands[:count]), list(operands[count:])

    def __repr__(self) -> str:
        return self.name


def _evaluate(*operands: Leaf, rule: LinearMap) -> list[Leaf]:
    return rule.push(*rule.divide(operands))


def _transpose(
    cotangents: Sequence[Leaf], *operands: Leaf, rule: LinearMap
) -> list[Leaf]:
    residuals, tangents = rule.divide(operands)
    given = [None if isinstance(ct, ad.Zero) else ct for ct in cotangents]
    # A pullback that nothing reaches must not run: it may raise, or print.
    if all(cotangent is None for cotangent in given):
        return [None] * len(operands)
    pulled = zip(tangents, rule.pull(residuals, given), strict=True)
    return [None] * len(residuals) + [
        cotangent if ad.is_undefined_primal(tangent) else None
        for tangent, cotangent in pulled
    ]


def _jvp(
    operands: Sequence[jax.Array], changes: Sequence[Leaf], *, rule: LinearMap
) -> tuple[list[Leaf], list[Leaf]]:
    residuals, tangents = rule.divide(operands)
    residual_changes, tangent_changes = rule.divide(changes)
    moving = [i for i, d in enumerate(residual_changes) if not isinstance(d, ad.Zero)]

    def push_at(*moved: jax.Array) -> list[Leaf]:
        return rule.push(replaced(residuals, moving, moved), tangents)

    # The product rule. The term that is linear in the tangents is this map again,
    # so that its transpose is still the pullback as written.
    terms = []
    if moving:
        at, along = [residuals[i] for i in moving], [changes[i] for i in moving]
        terms.append(jax.jvp(push_at, at, along)[1])
    if not all(isinstance(change, ad.Zero) for change in tangent_changes):
        terms.append(rule(*residuals, *map(ad.instantiate_zeros, tangent_changes)))
    if not terms:
        return rule(*operands), [ad.Zero(aval) for aval in rule.out_avals]
    return rule(*operands), list(map(total, zip(*terms, strict=True)))


def _batch(
    axis: AxisData,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    rule: LinearMap,
) -> tuple[list[jax.Array], list[int | None]]:
    if all(dim is None for dim in dims):
        return rule(*operands), [None] * len(rule.out_avals)
    residual_dims, tangent_dims = rule.divide(dims)

    def mapped(function: Map, dims: int | list[int | None]) -> Map:
        return jax.vmap(
            function, (residual_dims, dims), axis_name=axis.name, axis_size=axis.size
        )

    # Every output is batched, so a tangent that was not gets the sum of its cotangents.
    def pull(residuals: Sequence[jax.Array], cotangents: Sequence[Leaf]) -> list[Leaf]:
        pulled = mapped(rule.pull, 0)(list(residuals), cotangents)
        return [
            ct if ct is None else _unbatch(ct, dim)
            for ct, dim in zip(pulled, tangent_dims, strict=True)
        ]

    out_avals = tuple(
        core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)
        for aval in rule.out_avals
    )
    push = mapped(rule.push, tangent_dims)
    batched = LinearMap(rule.name, push, pull, rule.residual_count, out_avals)
    return batched(*operands), [0] * len(out_avals)


def _unbatch(cotangent: jax.Array, dim: int | None) -> jax.Array:
    return cotangent.sum(0) if dim is None else jax.numpy.moveaxis(cotangent, 0, dim)


_linear_p = core.Primitive("chainrax_linear")
_linear_p.multiple_results = True
_linear_p.def_impl(_evaluate)
# The types are given, so that `grad` never has to trace the pushforward.
_linear_p.def_abstract_eval(lambda *_, rule: list(rule.out_avals))
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _jvp
batching.fancy_primitive_batchers[_linear_p] = _batch
