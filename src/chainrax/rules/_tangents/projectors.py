"""`ProjectTo`, and the projectors for matrices with a structure."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from chainrax._support.leaves import PyTree, is_numeric
from chainrax._support.messages import describe
from chainrax.rules._errors import RuleError
from chainrax.rules._tangents.markers import NotImplementedTangent, Thunk, is_zero
from chainrax.rules._tangents.matching import Matching
from chainrax.rules._tangents.projection import cast, project_leaves


class ProjectTo:
    """Map tangents into the tangent space of one primal, through a whole pytree.

    The result is that of `canonicalize`, except that a bare marker passes through, a
    thunk stays delayed, and an integer gets `NoTangent()` whatever it is given. Every
    rule's tangents are cast like this already; call it to impose a `structure`.

    Args:
        primal: PyTree pytree.
        structure: A projector for every leaf, or a `Tangent` or pytree that holds
            projectors for some. A projector is `Symmetric()`, `Triangular()`,
            `Diagonal()`, `Masked(mask)`, or your own function of one array.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> project = cr.ProjectTo(jnp.eye(2), structure=cr.Symmetric())
        >>> project(jnp.array([[1, 4], [0, 1]])).tolist()
        [[1.0, 2.0], [2.0, 1.0]]
    """

    def __init__(self, primal: PyTree, *, structure: PyTree = None) -> None:
        self._primal = primal
        if callable(structure) and jax.tree_util.all_leaves([structure]):
            self._projectors = [structure] * len(jax.tree.leaves(primal))
            return
        matched = Matching("ProjectTo's structure")
        matched.add(primal, structure, "primal")
        for projector, path in zip(matched.tangents, matched.paths, strict=True):
            if not (is_zero(projector) or callable(projector)):
                raise matched.error(
                    path, f"is {describe(projector)}. Give a projector or None."
                )
        self._projectors = matched.tangents

    def __call__(self, tangent: PyTree) -> Any:
        if isinstance(tangent, Thunk):
            return Thunk(lambda: self(tangent()))
        if is_zero(tangent) or isinstance(tangent, NotImplementedTangent):
            return tangent
        parts = project_leaves(
            "ProjectTo", self._primal, tangent, "primal", forgiving=True
        )
        return jax.tree.unflatten(
            jax.tree.structure(self._primal),
            [
                _impose(projector, part) if is_numeric(part) else part
                for projector, part in zip(self._projectors, parts, strict=True)
            ],
        )


def _impose(projector: Callable[[jax.Array], Any], tangent: jax.Array) -> jax.Array:
    if is_zero(projector):
        return tangent
    result = projector(tangent)
    if np.shape(result) != tangent.shape:
        raise RuleError(
            f"ProjectTo: the projector {projector!r} turned {describe(tangent)} into "
            f"{describe(result)}. It must keep the shape."
        )
    return cast(result, tangent.dtype, "", None)


def _matrices(projector: Any, tangent: ArrayLike, *, square: bool = False) -> jax.Array:
    tangent = jnp.asarray(tangent)
    if tangent.ndim < 2 or (square and tangent.shape[-1] != tangent.shape[-2]):
        raise RuleError(
            f"{type(projector).__name__} expects {'square ' * square}matrices on the "
            f"last two axes, but got {describe(tangent)}. Give it only to such leaves."
        )
    return tangent


@dataclasses.dataclass(frozen=True, kw_only=True)
class Symmetric:
    """The projector `(t + t.T) / 2`; with `hermitian`, the conjugate transpose.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> cr.Symmetric()(jnp.array([[1.0, 2.0], [4.0, 8.0]])).tolist()
        [[1.0, 3.0], [3.0, 8.0]]
    """

    hermitian: bool = False

    def __call__(self, tangent: ArrayLike) -> jax.Array:
        tangent = _matrices(self, tangent, square=True)
        return (tangent + (tangent.mT.conj() if self.hermitian else tangent.mT)) / 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Triangular:
    """Keeps the `lower` or upper triangle; with a `unit` diagonal, not the diagonal.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> cr.Triangular(unit=True)(jnp.array([[1.0, 2.0], [4.0, 8.0]])).tolist()
        [[0.0, 0.0], [4.0, 0.0]]
    """

    lower: bool = True
    unit: bool = False

    def __call__(self, tangent: ArrayLike) -> jax.Array:
        tangent, offset = _matrices(self, tangent), int(self.unit)
        return jnp.tril(tangent, -offset) if self.lower else jnp.triu(tangent, offset)


@dataclasses.dataclass(frozen=True)
class Diagonal:
    """Keeps the diagonal.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> cr.Diagonal()(jnp.array([[1.0, 2.0], [4.0, 8.0]])).tolist()
        [[1.0, 0.0], [0.0, 8.0]]
    """

    def __call__(self, tangent: ArrayLike) -> jax.Array:
        return jnp.tril(jnp.triu(_matrices(self, tangent)))


@dataclasses.dataclass(frozen=True, eq=False)
class Masked:
    """Keeps the entries where `mask` is true. The others become zero, even NaNs.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> cr.Masked([True, False])(jnp.array([[1.0, 2.0], [4.0, 8.0]])).tolist()
        [[1.0, 0.0], [4.0, 0.0]]
    """

    mask: ArrayLike

    def __call__(self, tangent: ArrayLike) -> jax.Array:
        tangent = jnp.asarray(tangent)
        try:
            mask = jnp.broadcast_to(jnp.asarray(self.mask, bool), tangent.shape)
        except ValueError:
            raise RuleError(
                f"Masked: the mask has shape {np.shape(self.mask)}, but the tangent "
                f"has shape {tangent.shape}. Give a mask that broadcasts to it."
            ) from None
        return jnp.where(mask, tangent, 0)
