"""Drawing and comparing tangents in tests."""

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.leaves import PyTree, is_differentiable
from chainrax.check._report import number
from chainrax.check._vectors import draw, epsilon, index_of, to_vector
from chainrax.rules import (
    NoTangent,
    RuleError,
    Tangent,
    Thunk,
    ZeroTangent,
    canonicalize,
)


def rand_tangent(primal: PyTree, *, seed: int = 0) -> PyTree:
    """A random tangent in the structure of `primal`, with `NoTangent()` for constants.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> tangent = cr.rand_tangent({"w": jnp.zeros(3), "n": 2})
        >>> tangent["w"].shape, tangent["n"]
        ((3,), NoTangent())
    """
    rng = np.random.default_rng(seed)

    def for_leaf(leaf: PyTree) -> PyTree:
        if not is_differentiable(leaf):
            return NoTangent()
        return jnp.asarray(draw(rng, np.shape(leaf), jax.typeof(leaf).dtype))

    return jax.tree.map(for_leaf, primal)


def test_approx(
    actual: PyTree, expected: PyTree, *, rtol: float | None = None, atol: float = 0.0
) -> None:
    """Assert that two values or tangents are close, leaf by leaf.

    Markers count as zeros, thunks are run, and a `Tangent` is matched by field name.

    Args:
        actual: PyTree pytree or tangent.
        expected: Likewise.
        rtol: Relative to the largest element of each leaf. By default the square root
            of the coarser dtype's spacing.
        atol: An absolute tolerance.

    Raises:
        AssertionError: With the path and the worst element of the first leaf that
            differs.

    Examples:
        >>> import chainrax as cr
        >>> cr.test_approx(cr.Tangent(w=1.0), {"w": 1.0 + 1e-12, "b": 0.0})
    """
    __tracebackhide__ = True
    actual, expected = (_forced(side) for side in (actual, expected))
    if isinstance(actual, Tangent) and isinstance(expected, Tangent):
        actual, expected = actual + 0 * expected, expected + 0 * actual
    try:
        if isinstance(actual, Tangent) and not isinstance(expected, Tangent):
            actual = _spread(expected, actual)
        elif isinstance(expected, Tangent) and not isinstance(actual, Tangent):
            expected = _spread(actual, expected)
    except RuleError as error:
        raise AssertionError(f"test_approx: {error}") from None
    _compare("value", actual, expected, rtol, atol)


test_approx.__test__ = False  # type: ignore[attr-defined]


def _is_marker(node: PyTree) -> bool:
    return node is None or isinstance(node, ZeroTangent | NoTangent)


def _forced(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: _forced(x()) if isinstance(x, Thunk) else x, tree)


def _spread(model: PyTree, tangent: Tangent) -> PyTree:
    def is_zero(node: PyTree) -> bool:
        return isinstance(node, ZeroTangent | NoTangent)

    return canonicalize(
        jax.tree.map(lambda x: 0.0 if is_zero(x) else x, model, is_leaf=is_zero),
        tangent,
    )


def _compare(path: str, a: PyTree, b: PyTree, rtol: float | None, atol: float) -> None:
    __tracebackhide__ = True
    if _is_marker(a) or _is_marker(b):
        for keys, leaf in jax.tree.leaves_with_path(b if _is_marker(a) else a):
            if is_differentiable(leaf):
                x, y = (np.zeros_like(leaf), leaf)[:: 1 if _is_marker(a) else -1]
                _compare_arrays(path + jax.tree_util.keystr(keys), x, y, rtol, atol)
        return
    left, right = (
        jax.tree.flatten_with_path(x, is_leaf=lambda node, x=x: node is not x)
        for x in (a, b)
    )
    if left[1:] != right[1:]:
        raise AssertionError(
            f"test_approx: {path} has the structure {left[1]}, but expected {right[1]}."
        )
    if not jax.tree_util.all_leaves([a]):
        for (keys, x), (_, y) in zip(left[0], right[0], strict=True):
            _compare(path + jax.tree_util.keystr(keys), x, y, rtol, atol)
    elif is_differentiable(a) or is_differentiable(b):
        _compare_arrays(path, a, b, rtol, atol)
    elif not (a is b or np.array_equal(a, b)):
        raise AssertionError(f"test_approx: {path} is {a!r}, but expected {b!r}.")


def _compare_arrays(
    path: str, a: PyTree, b: PyTree, rtol: float | None, atol: float
) -> None:
    __tracebackhide__ = True
    if np.shape(a) != np.shape(b):
        raise AssertionError(
            f"test_approx: {path} has shape {np.shape(a)}, but expected {np.shape(b)}."
        )
    if rtol is None:
        floats = filter(is_differentiable, (a, b))
        rtol = max(epsilon(np.asarray(x).dtype) for x in floats) ** 0.5
    x, y = to_vector(a), to_vector(b)
    with np.errstate(invalid="ignore"):
        gaps = np.where(x == y, 0, np.nan_to_num(np.abs(x - y), nan=np.inf))
    size = np.nan_to_num(np.abs(y), posinf=0).max(initial=0)
    if gaps.max(initial=0) > atol + rtol * size:
        worst = gaps.argmax()
        index = list(index_of(worst, np.shape(a)))
        raise AssertionError(
            f"test_approx: {path}{f' at {index}' if index else ''} is "
            f"{number(x[worst], 9)}, but expected {number(y[worst], 9)}."
        )
