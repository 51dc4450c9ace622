import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr

apply = cr.custom_rule(lambda f, x: f(x))


@apply.def_rrule
def tripled(f, x):
    y, pullback = cr.rrule_via_ad(apply.primal, f, x)
    return y, lambda dy: pullback(3 * dy)


W, X = np.float32([0.5, -1.0]), np.float32([0.3, 0.7])


def loss(call, w, x):
    order, scale = jnp.argsort(x)[::-1], 2 * w[0]
    return call(lambda z: (jnp.sin(w * z)[order] * scale).sum(), x)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(f, (0, 1)),
        lambda f: jax.jit(jax.grad(jax.jit(f), (0, 1))),
        lambda f: jax.jit(
            jax.grad(lambda w, x: jax.lax.map(lambda v: f(v, x), w[None]).sum())
        ),
        lambda f: jax.jit(
            jax.grad(lambda w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, -x])).sum())
        ),
    ],
    ids=["eager", "jit", "scan", "vmap"],
)
def test_a_rule_gives_tangents_to_what_a_function_captures(transform):
    ours = transform(lambda *a: loss(lambda f, x: apply(cr.closure(f, x), x), *a))
    expected = transform(lambda *a: 3 * loss(apply.primal, *a))
    chex.assert_trees_all_close(ours(W, X), expected(W, X), rtol=1e-5)


def test_it_is_a_pytree_of_the_captured_arrays():
    w = jnp.asarray(W)
    f = cr.closure(
        lambda x, mode: {"y": w * x["a"], "mode": mode},
        {"a": jax.ShapeDtypeStruct((), np.float32)},
        "same",
    )
    assert repr(f) == "closure(<lambda>, [float32[2]])"
    result = jax.tree.map(jnp.negative, f)({"a": 2}, "same")
    assert (result["y"].tolist(), result["mode"]) == ([-1, 2], "same")


def test_it_leaks_no_tracer_and_may_leave_jit():
    with jax.checking_leaks():
        f = jax.jit(lambda w: cr.closure(lambda x: w * x, 0.0))(2.0)
    assert f(3.0) == 6


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X,), "made for arguments with the structure"),
        ((X[:1], "a"), r"made for float32\[2\] at args\[0\], but got float32\[1\]"),
        ((X.astype(np.float16), "a"), "but got float16"),
        ((X, "b"), r"made for 'a' at args\[1\], but got 'b'"),
    ],
)
def test_other_arguments_are_refused(args, message):
    with pytest.raises(cr.RuleError, match=message):
        cr.closure(lambda x, mode: x, X, "a")(*args)


def test_bad_uses_are_explained():
    with pytest.raises(TypeError, match=r"closure\(f, \*example_args\)"):
        cr.closure(X, abs)
    with pytest.raises(TypeError, match="closure traces <lambda>"):
        cr.closure(lambda x: x if x > 0 else -x, 1.0)
