"""Bringing a tangent into its primal's shape, dtype and placement."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals.jaxprs import Aval
from chainrax._support.jax_internals.meshes import MeshAxes, vary
from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import (
    Leaf,
    PyTree,
    is_differentiable,
    is_numeric,
    zeros_like,
)
from chainrax._support.messages import describe
from chainrax.rules._errors import MissingDerivativeError, RuleError
from chainrax.rules._tangents.markers import (
    NoTangent,
    NotImplementedTangent,
    Thunk,
    is_zero,
)
from chainrax.rules._tangents.matching import Matching, zero_for

OnCast = Callable[[str, Any, Any], None]
"""Told of each cast: the path, the tangent's dtype and the primal's."""


def checked_leaves(matched: Matching) -> list[Any]:
    """For each leaf a marker, or a tangent of the right shape that is not cast yet."""
    leaves = zip(matched.primals, matched.tangents, matched.paths, strict=True)
    return [_check(matched, *leaf) for leaf in leaves]


def _check(matched: Matching, primal: PyTree, tangent: PyTree, path: str) -> Any:
    if is_zero(tangent):
        return zero_for(primal)
    if not is_differentiable(primal):
        if _may_be_dropped(primal, tangent):
            return NoTangent()
        raise matched.error(
            path,
            f"is {describe(tangent)}, but the primal is {describe(primal)}, a constant "
            "that has no derivative. Use NoTangent(), or make the primal a float.",
        )
    if isinstance(tangent, NotImplementedTangent):
        return tangent
    if not is_numeric(tangent):
        raise matched.error(
            path,
            f"is {describe(tangent)}, but the primal is {describe(primal)}. Give an "
            "array of that shape, or ZeroTangent().",
        )
    check_shape(matched, primal, tangent, path)
    return tangent


def check_shape(matched: Matching, primal: PyTree, tangent: PyTree, path: str) -> None:
    """Refuse a tangent of another shape: summing it silently would hide bugs."""
    expected, found = np.shape(primal), np.shape(tangent)
    if found == expected:
        return
    if found == expected[::-1]:
        fix = "Transpose it."
    elif _broadcasts(expected, found):
        fix = "If the primal was broadcast, use chainrax.unbroadcast(tangent, primal)."
    elif not found:
        fix = "Broadcast it to that shape, or use ZeroTangent() for a zero."
    else:
        fix = "Give it that shape, and check that it was built from this very leaf."
    raise matched.error(
        path, f"has shape {found}, but the primal has shape {expected}. {fix}"
    )


def _broadcasts(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    pairs = zip(small[::-1], large[::-1], strict=False)
    return len(small) <= len(large) and all(a in (1, b) for a, b in pairs)


def _may_be_dropped(primal: PyTree, tangent: PyTree) -> bool:
    """Whether the tangent of a constant is a placeholder, such as `tree.map` leaves."""
    if tangent is primal or isinstance(tangent, NotImplementedTangent):
        return True
    if is_tracer(tangent):
        return not is_differentiable(tangent)
    return is_numeric(tangent) and not np.any(tangent)


def cast(
    tangent: Leaf, dtype: np.dtype, path: str, on_cast: OnCast | None
) -> jax.Array:
    """Give a tangent its primal's dtype. A real primal keeps the real part."""
    tangent = tangent if is_tracer(tangent) else jnp.asarray(tangent)
    if tangent.dtype == dtype:
        return tangent
    drops_imaginary = tangent.dtype.kind == "c" and dtype.kind != "c"
    if on_cast and (drops_imaginary or not jax.typeof(tangent).weak_type):
        on_cast(path, tangent.dtype, dtype)
    return (tangent.real if drops_imaginary else tangent).astype(dtype)


def place(
    tangent: jax.Array, want: Aval, summable: MeshAxes, where: str, path: str
) -> jax.Array:
    """Sum or spread `tangent` over devices until it has the type `want`.

    A replicated weight that met sharded data has one cotangent on each device, and
    their sum is its gradient. `summable` holds the axes for which that is so. The
    cotangent of a `reduced` weight is `unreduced`: its sum is left for later.
    """
    have = jax.typeof(tangent)
    if have.mat == want.mat and have.sharding == want.sharding:
        return tangent
    if pending := have.mat.varying & want.mat.unreduced:
        tangent = jax.lax.pcast(tangent, _in_order(pending), to="unreduced")
    if extra := have.mat.varying - want.mat.varying - pending:
        if not extra <= summable:
            raise RuleError(
                f"{where}: the tangent for {path} differs between the devices along "
                f"{list(_in_order(extra))}, but the primal does not. Combine it with "
                "jax.lax.psum.",
                path=path,
            )
        tangent = jax.lax.psum(tangent, _in_order(extra))
    tangent = vary(tangent, want.mat.varying)
    if want.sharding.mesh.explicit_axes and have.sharding != want.sharding:
        return jax.sharding.reshard(tangent, want.sharding)
    return tangent


def _in_order(axes: MeshAxes) -> tuple[Any, ...]:
    return tuple(sorted(axes, key=str))


def missing_error(where: str, path: str, marker: NotImplementedTangent) -> RuleError:
    """The error for a `not_implemented` tangent that turned out to be needed."""
    return MissingDerivativeError(
        f"{where}: the derivative for {path} is needed, but is not implemented: "
        f"{marker.reason}. Write it, or hold that argument fixed with "
        "chainrax.ignore_derivatives.",
        path=path,
    )


def project_leaves(
    where: str, primal: PyTree, tangent: PyTree, root: str, *, forgiving: bool = False
) -> list[Any]:
    """One marker or finished array for each leaf of `primal`.

    If `forgiving`, the tangent of an integer or a function is dropped, not refused.
    """
    matched = Matching(where)
    matched.add(primal, tangent, root)
    if forgiving:
        pairs = zip(matched.primals, matched.tangents, strict=True)
        matched.tangents = [
            part if is_differentiable(leaf) else None for leaf, part in pairs
        ]
    return [
        cast(part, jax.typeof(leaf).dtype, "", None) if is_numeric(part) else part
        for leaf, part in zip(matched.primals, checked_leaves(matched), strict=True)
    ]


def canonicalize(primal: PyTree, tangent: PyTree) -> Any:
    """Write a tangent in its primal's own structure, with every field present.

    Arrays take their primal's dtype and thunks are run. A float field that was left
    out becomes `ZeroTangent()`, and any other leaf `NoTangent()`.

    Raises:
        RuleError: For an unknown field, a wrong shape or a tangent for a constant.

    Examples:
        >>> import chainrax as cr
        >>> cr.canonicalize({"w": 1.0, "n": 3}, cr.Tangent())
        {'n': NoTangent(), 'w': ZeroTangent()}
    """
    leaves = project_leaves("canonicalize", primal, tangent, "primal")
    return jax.tree.unflatten(jax.tree.structure(primal), leaves)


def zero_tangent(primal: PyTree) -> Any:
    """Dense zeros in the structure of `primal`, and `NoTangent()` for its constants.

    Examples:
        >>> import chainrax as cr
        >>> zero = cr.zero_tangent({"w": 1.0, "n": 3})
        >>> float(zero["w"]), zero["n"]
        (0.0, NoTangent())
    """
    return jax.tree.map(
        lambda x: zeros_like(x) if is_differentiable(x) else NoTangent(), primal
    )


def add_to_primal(primal: PyTree, tangent: PyTree) -> Any:
    """Move `primal` along `tangent`."""
    leaves, treedef = jax.tree.flatten(primal)
    steps = project_leaves("primal + Tangent", primal, tangent, "primal")
    for step in steps:
        if isinstance(step, NotImplementedTangent):
            step.refuse()
    return jax.tree.unflatten(
        treedef, [a + b for a, b in zip(leaves, steps, strict=True)]
    )


def unbroadcast(tangent: PyTree, primal: PyTree) -> Any:
    """Sum `tangent` over the axes along which `primal` was broadcast.

    Markers pass through, and a thunk stays delayed.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> cr.unbroadcast(jnp.ones((4, 3)), jnp.zeros(3))
        Array([4., 4., 4.], dtype=float32)
    """
    if isinstance(tangent, Thunk):
        return Thunk(lambda: unbroadcast(tangent(), primal))
    if is_zero(tangent) or isinstance(tangent, NotImplementedTangent):
        return tangent
    shape, found = np.shape(primal), np.shape(tangent)
    if not _broadcasts(shape, found):
        raise RuleError(
            f"unbroadcast: a primal of shape {shape} does not broadcast to the "
            f"tangent's shape {found}. The order is unbroadcast(tangent, primal)."
        )
    padded = (1,) * (len(found) - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != found[axis]]
    return jnp.sum(tangent, axis=axes).reshape(shape)
