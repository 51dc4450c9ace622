"""Each case's label, verified without the checker: by autodiff of its reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.check import gradient_cases, hard_cases, model_cases
from tests.check.gradient_cases import REFERENCES
from tests.check.selection import some

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("standard_promotion")]


def is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def in_doubles(leaf):
    return leaf.astype(jnp.promote_types(leaf.dtype, jnp.float64))


def gradients(function, args, floats):
    """For each of the first outputs, the gradient of a random weighting of it."""
    leaves, treedef = jax.tree.flatten(args)

    def losses(floats):
        moved, rng = iter(floats), np.random.default_rng(0)
        point = [next(moved) if is_float(leaf) else leaf for leaf in leaves]
        outputs = filter(is_float, jax.tree.leaves(function(*treedef.unflatten(point))))
        weighted = [y * (rng.normal(size=(*y.shape, 2)) @ [1, 1j]) for y in outputs]
        return [-1.5 * y.real.sum() for y in weighted[:2]]

    def each(floats):
        count = len(jax.eval_shape(losses, floats))
        return [jax.grad(lambda x, n=n: losses(x)[n])(floats) for n in range(count)]

    try:
        return jax.jit(each)(floats)
    except ValueError:  # A while loop has no reverse mode.
        return jax.jit(jax.jacfwd(losses))(floats)


@pytest.mark.parametrize(
    "case",
    some(gradient_cases.CASES + hard_cases.CASES + model_cases.CASES, every=9),
)
def test_the_label_and_the_path(case):
    with jax.enable_x64(case.x64):
        args = case.make_args()
    named = jax.tree.leaves_with_path(args)
    paths = ["args" + jax.tree_util.keystr(k) for k, x in named if is_float(x)]
    floats = [x for _, x in named if is_float(x)]
    is_half = any(x.dtype.itemsize == 2 for x in floats) or "float16" in case.name
    rtol = 1e-2 if is_half else 3e-8 if case.x64 else 1e-4
    if case.kind == "cotangent dtype":
        pulled = gradients(case.fn, args, floats)[0]
        wrong = [
            p
            for p, x, g in zip(paths, floats, pulled, strict=True)
            if x.dtype != g.dtype
        ]
    else:
        # Callbacks run on another thread, which sees only the global setting.
        jax.config.update("jax_enable_x64", True)
        try:
            if not case.name.startswith("float32_constant"):  # It refuses doubles.
                floats = list(map(in_doubles, floats))
            claimed, true = (
                jax.tree.map(np.asarray, gradients(f, args, floats))
                for f in (case.fn, REFERENCES[case.name])
            )
        finally:
            jax.config.update("jax_enable_x64", False)
        wrong = [
            path
            for n, path in enumerate(paths)
            if not all(
                np.all(abs(a[n] - b[n]) <= rtol * abs(b[n]).max(initial=0))
                for a, b in zip(claimed, true, strict=True)
            )
        ]
    assert wrong[:1] == ([] if case.correct else [case.where])
