"""Whatever a bare `jax.custom_vjp` can do, an rrule can."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr

both_lowerings = pytest.mark.parametrize("forward", [False, True])


def product(delay):
    f = cr.custom_rule(lambda a, b: a * b)

    @f.def_rrule
    def rrule(a, b):
        twice, thrice = 2 * a, 3 * b
        return f(a, b), lambda d: (delay(lambda: d * thrice), delay(lambda: d * twice))

    return f


@pytest.mark.parametrize("delay", [cr.Thunk, lambda work: work()])
def test_threads_differentiate_one_jitted_function(delay):
    f, interval = product(delay), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(10):
            jitted = jax.jit(lambda a, b: f(a, b))
            jitted.trace(2.0, 3.0)

            def slope(argnum, jitted=jitted):
                return jax.make_jaxpr(jax.grad(jitted, argnum))(2.0, 3.0)

            with ThreadPoolExecutor(2) as pool, jax.disable_jit():
                programs = pool.map(slope, [0, 1])
                slopes = [jax.extend.core.jaxpr_as_fun(p)(2.0, 3.0) for p in programs]
            assert slopes == [[9], [4]]
    finally:
        sys.setswitchinterval(interval)


def test_second_derivatives_through_scan_for_each_argument_in_turn():
    f = product(cr.Thunk)

    def scanned(a, b):
        return jax.lax.scan(lambda c, _: (f(c, b) ** 2, None), a, length=1)[0]

    first = jax.jit(jax.grad(scanned))  # 2 * f(a, b) * 3 * b
    slopes = [jax.grad(first, argnum)(2.0, 5.0) for argnum in (0, 1, 0)]
    assert slopes == [2 * 15 * 15, 2 * 4 * 15 + 60, 2 * 15 * 15]


@both_lowerings
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_pullback_may_raise_if_no_cotangent_reaches_it(wrap, forward):
    def missing(dy):
        raise NotImplementedError("no backward kernel")

    f = cr.custom_rule(lambda x: 2 * x, forward=forward)
    f.def_rrule(lambda x: (2 * x, missing))
    with jax.checking_leaks():
        unused = jax.grad(lambda x: x + jax.lax.stop_gradient(wrap(f)(x)))
        assert jax.jit(unused)(1.0) == 1
    with pytest.raises(
        NotImplementedError, match=r"(?s)no backward kernel.*in missing"
    ):
        jax.jit(jax.grad(wrap(f)))(1.0)


def test_a_pullback_that_ignores_its_cotangent_leaks_no_tracer():
    f = cr.custom_rule(lambda x, y: x * y, forward=True)
    f.def_rrule(lambda x, y: (x * y, lambda dz: (y, x)))
    assert [float(slope) for slope in jax.grad(f, (0, 1))(3.0, 4.0)] == [4, 3]


@both_lowerings
@pytest.mark.parametrize(
    "run",
    [
        lambda f, ref: jax.grad(f)(1.0, ref),
        lambda f, ref: jax.grad(jax.jit(f))(1.0, ref),
        lambda f, ref: jax.jit(jax.grad(f))(1.0, ref),
        lambda f, ref: jax.jit(jax.grad(lambda x: f(x, ref)))(1.0),
        lambda f, ref: jax.grad(
            lambda x: jax.lax.scan(lambda c, _: (f(c, ref), None), x, length=1)[0]
        )(1.0),
    ],
    ids=["eager", "jit inside", "jit outside", "captured", "scan"],
)
def test_a_pullback_writes_to_a_ref(run, forward):
    stash = cr.custom_rule(lambda ref, x: x, forward=forward)

    @stash.def_rrule
    def rrule(ref, x):
        def pullback(dy):
            ref[...] += dy
            return cr.NoTangent(), dy

        return x, pullback

    ref = jax.new_ref(jnp.float32(1))
    assert run(lambda x, ref: 3 * stash(ref, x), ref) == 3
    assert ref[...] == 4


def test_a_hook_writes_to_a_ref():
    def f(x, ref):
        return 3 * cr.hook(lambda dx: jax.ref.set(ref, ..., dx), x)

    ref = jax.new_ref(jnp.float32(0))
    assert jax.grad(jax.jit(f))(1.0, ref) == ref[...] == 3


@both_lowerings
@pytest.mark.parametrize("manual", [False, True])
def test_a_reduced_weight_gets_an_unreduced_gradient(forward, manual):
    f = cr.custom_rule(lambda x, w: x @ w, forward=forward)
    if manual:
        f.def_rrule(lambda x, w: (f(x, w), lambda dy: (None, x.T @ dy)))
    else:
        f.def_rrule(lambda x, w: jax.vjp(f.primal, x, w))

    def gradient(g):
        if manual:
            g = jax.shard_map(g, out_specs=jax.P("i"))
        result = jax.jit(jax.grad(lambda w, x: g(x, w).sum()))(w, x)
        return jax.typeof(result), jax.sharding.reshard(result, jax.P())

    with jax.set_mesh(jax.make_mesh((4,), ("i",), devices=jax.devices("cpu"))):
        x = jax.device_put(np.arange(24.0).reshape(4, 6), jax.P("i"))
        w = jax.device_put(jnp.ones((6, 2)), jax.P(reduced={"i"}))
        ours, expected = gradient(f), gradient(f.primal)
        assert ours[0] == expected[0]
        chex.assert_trees_all_close(ours[1], expected[1])


@both_lowerings
def test_an_eager_vjp_keeps_only_what_the_pullback_captured(forward):
    f = cr.custom_rule(lambda x, data, index: jnp.sin(x) + data[index], forward=forward)

    @f.def_rrule
    def rrule(x, data, index):
        slope = jnp.cos(x)
        return f(x, data, index), lambda dy: (dy * slope, None, None)

    x, data, index = jnp.zeros(3), jnp.ones(3), jnp.arange(3)
    y, pullback = jax.vjp(lambda x, d=data, i=index: f(x + 0, d, i), x)
    references = list(map(weakref.ref, (x, data, index, y)))
    del x, data, index, y
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert pullback(jnp.ones(3))[0].tolist() == [1, 1, 1]


def test_an_frule_that_hands_markers_to_jax_is_told_what_to_call():
    pick = cr.custom_rule(lambda values, index: values[index])
    pick.def_frule(lambda primals, tangents: jax.jvp(pick.primal, primals, tangents))
    with pytest.raises(cr.RuleError, match="frule_via_ad"):
        jax.grad(pick)(jnp.ones(3), jnp.int32(1))
