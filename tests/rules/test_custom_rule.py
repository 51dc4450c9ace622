import copy
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import struct

import chainrax as cr
from chainrax import NoTangent, Tangent, Thunk, ZeroTangent


def plain(f):
    return f


def staged_inside(f):
    return jax.jit(f)


both_ways = pytest.mark.parametrize("wrap", [plain, staged_inside])
both_lowerings = pytest.mark.parametrize("forward", [False, True])


def with_pullback(primal, pullback, **options):
    f = cr.custom_rule(primal, **options)
    f.def_rrule(lambda *args: (f(*args), lambda dy: pullback(dy, *args)))
    return f


def test_the_function_keeps_its_looks():
    def area(width: float, *, unit: str = "m") -> float:
        """The docstring."""
        return width

    f = cr.custom_rule(area)
    assert (f.__name__, f.__doc__, f.primal) == ("area", "The docstring.", area)
    assert inspect.signature(f) == inspect.signature(area)
    assert copy.deepcopy(f) is f
    assert jax.grad(f)(1.0) == 1


@both_ways
@pytest.mark.parametrize(
    "rrule",
    [
        lambda x, scale=2.0: (x * scale, lambda dy: 10 * dy * scale),
        lambda x, *, scale=2.0: (x * scale, lambda dy: (10 * dy * scale,)),
        lambda x, scale: (x * scale, lambda dy: (10 * dy * scale, NoTangent())),
        lambda x, **kw: (x * kw["scale"], lambda dy: 10 * dy * kw["scale"]),
    ],
)
def test_defaults_and_keywords(rrule, wrap):
    f = cr.custom_rule(lambda x, scale=2.0: x * scale)
    f.def_rrule(rrule)
    assert jax.grad(wrap(f))(1.0) == 20
    assert jax.grad(lambda x: wrap(f)(x=x, scale=3.0))(1.0) == 30


def test_an_frule_may_name_a_default_or_count_it_among_the_primals():
    for frule in (
        lambda p, t: (p[0] * p[1], 10 * t[0] * p[1]),
        lambda p, t, scale=2.0: (p[0] * scale, 10 * t[0] * scale),
    ):
        f = cr.custom_rule(lambda x, scale=2.0: x * scale)
        f.def_frule(frule)
        assert jax.grad(f)(1.0) == 20
        assert jax.grad(f)(1.0, scale=3.0) == 30


@both_lowerings
def test_static_leaves_reach_the_rule_as_they_are(forward):
    seen = []

    def pullback(dy, function, mode, count, *xs):
        seen.append((function, mode, count))
        return None, NoTangent(), NoTangent(), *(5 * dy for _ in xs)

    f = with_pullback(lambda g, mode, n, *xs: sum(xs), pullback, forward=forward)
    assert (
        jax.jit(jax.grad(lambda x: f(abs, "same", 3, x, np.float32(2), x)))(1.0) == 10
    )
    assert seen == [(abs, "same", 3)]


class Scale(struct.PyTreeNode):
    weight: jax.Array

    @cr.custom_rule
    def __call__(self, x):
        return self.weight * x

    @__call__.def_rrule
    def _rrule(self, x):
        return self(x), lambda dy: (Tangent(weight=3 * dy * x), 3 * dy * self.weight)


@both_ways
def test_methods(wrap):
    model, x = jax.grad(wrap(lambda model, x: model(x)), (0, 1))(Scale(2.0), 5.0)
    assert (model.weight, x) == (15, 6)


@both_ways
@both_lowerings
def test_an_unused_output_does_not_poison_the_gradient(wrap, forward):
    f = with_pullback(
        lambda x: (x, jnp.sqrt(x), jnp.int32(1)),
        lambda dy, x: dy[0] + jnp.where(x >= 0, dy[1] / (2 * jnp.sqrt(x)), 0),
        forward=forward,
    )
    assert jax.grad(lambda x: wrap(f)(x)[0])(0.0) == 1
    assert cr.rrule(f, 0.0)[1](Tangent(1.0))[0] == 1
    assert cr.rrule(f.primal, 0.0)[1](Tangent(1.0))[0] == 1


def test_a_fixed_argument_does_not_poison_an_frule():
    f = cr.custom_rule(lambda x, y: x + jnp.sqrt(y))
    f.def_frule(lambda p, t: (f(*p), t[0] + t[1] / (2 * jnp.sqrt(p[1]))))
    assert jax.grad(f)(1.0, 0.0) == jax.jacfwd(f)(1.0, 0.0) == 1


@both_lowerings
def test_complex_numbers_follow_jax(forward):
    f = with_pullback(
        lambda z, r: z * z * r.astype(z.dtype),
        lambda dy, z, r: (2 * dy * z * r.astype(z.dtype), dy * z * z),
        forward=forward,
    )
    args = jnp.complex64(1 + 2j), jnp.float32(3)
    assert cr.rrule(f, *args)[1](1j) == jax.vjp(f.primal, *args)[1](jnp.complex64(1j))
    if forward:
        assert jax.jvp(f, args, args) == jax.jvp(f.primal, args, args)


def test_an_eager_rule_may_branch_and_use_numpy():
    f = cr.custom_rule(lambda x: x if x > 0 else -x)
    f.def_rrule(lambda x: (f(x), lambda dy: np.asarray(dy) * (3 if x > 0 else -3)))
    assert jax.grad(f)(-2.0) == -3


def test_a_rule_may_call_the_host():
    def on_host(function, x):
        return jax.pure_callback(function, x, x, vmap_method="expand_dims")

    f = with_pullback(
        lambda x: on_host(scipy.special.i0, x),
        lambda dy, x: dy * on_host(scipy.special.i1, x),
        forward=True,
    )
    x = jnp.array([0.5, 2.0])
    for jacobian in (jax.jacrev, jax.jacfwd):
        np.testing.assert_allclose(
            jax.jit(jacobian(f))(x), np.diag(scipy.special.i1(x)), rtol=1e-6
        )


@both_ways
@both_lowerings
def test_unwanted_tangents_are_not_computed(wrap, forward):
    def never():
        raise AssertionError("the thunk ran")

    f = with_pullback(
        lambda a, b, c: a * b * c,
        lambda dy, *_: (Thunk(lambda: 7 * dy), Thunk(never), cr.not_implemented("why")),
        forward=forward,
    )
    assert jax.grad(wrap(f))(1.0, 2.0, 3.0) == 7
    with pytest.raises(NotImplementedError, match=r"args\[2\].*why"):
        jax.grad(wrap(f), 2)(1.0, 2.0, 3.0)


def test_rrule_hands_on_a_missing_derivative():
    f = with_pullback(lambda a, b: a * b, lambda d, a, b: (d * b, cr.not_implemented()))
    da, db = cr.rrule(f, 1.0, 2.0)[1](1.0)
    assert da == 2
    assert repr(db).startswith("not_implemented")


def test_a_selective_pullback_learns_what_is_wanted():
    seen = []
    f = cr.custom_rule(lambda a, b: a * b)

    @f.def_rrule(selective=True)
    def rrule(a, b):
        return a * b, lambda dy, wanted: seen.append(wanted) or (dy * b, dy * a)

    jax.grad(jax.jit(f), 1)(1.0, 2.0)
    assert seen == [(False, True)]


def test_rules_are_chosen_by_type():
    class Special(Scale):
        pass

    class Plain(Special):
        pass

    f = cr.custom_rule(lambda m: jax.tree.leaves(m)[0])
    for kind, slope in [(Special, 4.0), (object, 2.0), (Scale, 3.0), (jax.Array, 5.0)]:
        f.def_rrule(on=kind)(
            lambda m, k=slope: (f(m), lambda dy: (jax.tree.map(lambda _: k * dy, m),))
        )
    f.opt_out(Plain)
    models = [Plain(1.0), [1.0], Scale(1.0), Special(1.0), 1.0]
    assert [jax.tree.leaves(jax.grad(f)(m))[0] for m in models] == [1, 2, 3, 4, 5]


def test_cotangents_are_cast_unless_strict():
    f = with_pullback(lambda x: x, lambda dy, x: dy.astype(jnp.float32))
    jitted = jax.jit(jax.grad(f))
    assert jitted(jnp.float16(1)).dtype == jnp.float16
    with cr.strict(), pytest.raises(cr.RuleError, match=r"<lambda>.*float32.*float16"):
        jitted(jnp.float16(1))


@both_ways
@both_lowerings
@pytest.mark.parametrize(
    ("pullback", "message"),
    [
        (lambda dy, a, b: (dy,), "returned 1 tangent, but expected 2"),
        (lambda dy, a, b: (NoTangent(), dy, dy), "unlike in Julia"),
        (lambda dy, a, b: None, "returned None"),
        (lambda dy, a, b: (dy * b, dy * a), r"args\[0\] has shape \(3,\).*unbroadcast"),
        (lambda dy, a, b: (dy[0], 0.0), r"args\[1\] has shape \(\).*ZeroTangent"),
    ],
)
def test_a_bad_pullback_is_explained(pullback, message, wrap, forward):
    f = with_pullback(lambda a, b: a * b, pullback, forward=forward)
    with pytest.raises(cr.RuleError, match=message):
        jax.grad(lambda *args: wrap(f)(*args).sum())(1.0, jnp.ones(3))


@both_ways
@pytest.mark.parametrize(
    ("rrule", "message"),
    [
        (lambda x: x, r"must return \(value, pullback\)"),
        (lambda x: (x, x), r"must return \(value, pullback\)"),
        (lambda x: ((x, x), lambda dy: dy), "has the structure"),
        (lambda x: (x[None], lambda dy: dy), r"value is float32\[1\] at output"),
    ],
)
def test_a_bad_rrule_is_explained(rrule, message, wrap):
    f = cr.custom_rule(lambda x: x)
    f.def_rrule(rrule)
    with pytest.raises(cr.RuleError, match=message):
        jax.grad(wrap(f))(1.0)


def test_a_tangent_in_the_wrong_slot_is_refused():
    f = cr.custom_rule(lambda x, scale=2.0: x * scale)
    f.def_rrule(lambda x, scale: (x * scale, lambda dy: (NoTangent(), dy * scale)))
    with pytest.raises(cr.RuleError, match="unlike in Julia"):
        jax.grad(f)(1.0)


@both_ways
@both_lowerings
@pytest.mark.parametrize("argument", [lambda w: 1.0, lambda w: w])
def test_a_differentiated_closure_is_refused(wrap, forward, argument):
    def loss(w):
        f = with_pullback(lambda x: x * w, lambda dy, x: dy * w, forward=forward)
        return f(argument(w))

    with pytest.raises(cr.RuleError, match="closes over"):
        jax.grad(wrap(loss))(2.0)


@both_lowerings
def test_a_closure_that_is_not_differentiated_works(forward):
    def slope(w):
        f = with_pullback(lambda x: x * w, lambda dy, x: 3 * dy * w, forward=forward)
        return jax.grad(f)(1.0)

    assert jax.jit(jax.vmap(slope))(jnp.array([1.0, 2.0])).tolist() == [3, 6]


def test_a_differentiated_keyword_is_refused():
    f = cr.custom_rule(lambda x, y=1.0, *, scale=1.0: x * y * scale)
    f.def_rrule(lambda x, y, *, scale: (x * y * scale, lambda dy: dy * y * scale))
    with pytest.raises(cr.RuleError, match="'scale' is being differentiated"):
        jax.grad(lambda s: f(1.0, scale=s))(2.0)
    with pytest.raises(cr.RuleError, match="none for 'y'"):
        jax.grad(lambda y: f(1.0, y=y))(2.0)


@both_ways
@pytest.mark.parametrize("via", [cr.rrule_via_ad, cr.rrule, jax.vjp])
def test_endless_recursion_is_explained(wrap, via):
    f = cr.custom_rule(lambda x: x)
    f.def_rrule(lambda x: via(f, x))
    with pytest.raises(cr.RuleError, match="calls itself without end"):
        jax.grad(wrap(f))(1.0)


def test_missing_forward_mode_is_explained():
    with pytest.raises(cr.RuleError, match="forward=True"):
        jax.jvp(with_pullback(lambda x: x, lambda dy, x: dy), (1.0,), (1.0,))
    f = with_pullback(lambda x: x, lambda dy, x: jnp.clip(dy, -1, 1), forward=True)
    assert jax.grad(lambda x: 5 * f(x))(1.0) == 1
    with pytest.raises(cr.RuleError, match="cannot transpose the pullback"):
        jax.jvp(f, (1.0,), (1.0,))


def test_scalar_rule_broadcasts_and_has_several_outputs():
    def polar(r, angle):
        return r * jnp.cos(angle), r * jnp.sin(angle)

    f = cr.scalar_rule(lambda p, r, a: ((jnp.cos(a), -p[1]), (jnp.sin(a), p[0])))(polar)
    args = jnp.array([[1.0], [2.0]]), jnp.array([[0.1, 0.2, 0.3]])
    for jacobian in (jax.jacrev, jax.jacfwd):
        np.testing.assert_allclose(
            jacobian(f, 1)(*args), jacobian(polar, 1)(*args), atol=1e-6
        )
    with pytest.raises(cr.RuleError, match="one partial for each argument"):
        jax.grad(cr.scalar_rule(lambda y, a, b: a)(lambda a, b: a * b))(1.0, 2.0)


def test_non_differentiable_never_differentiates_the_body():
    opaque = cr.non_differentiable(lambda x: jax.pure_callback(np.abs, x, x))
    assert jax.grad(lambda x: x * opaque(x))(jnp.float32(3)) == 3


def test_gradient_and_frule_take_any_leaves():
    def f(model, x):
        return model["g"](model["w"] * x), "aux"

    model = {"g": jnp.sin, "w": 0.0}
    (d_model, dx), aux = cr.gradient(f, model, 2, has_aux=True)
    assert (d_model, dx, aux) == ({"g": NoTangent(), "w": 2}, NoTangent(), "aux")
    y, dy = cr.frule(f, (model, 2.0), (Tangent(w=1.0), ZeroTangent()))
    assert (y, dy) == ((0, "aux"), (2, NoTangent()))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((np.ones(12, np.int32), 1.0), {"argnums": 0}, r"args\[0\] is int32\[12\]"),
        ((1, 2), {}, "integers have no gradient"),
        ((1.0, 2.0), {"argnums": 2}, "argnums=2"),
        ((1.0, jnp.ones(2)), {}, "real scalar"),
        ((1.0, 2.0), {"has_aux": True}, r"\(value, aux\)"),
    ],
)
def test_gradient_explains_bad_calls(args, options, message):
    with pytest.raises(cr.RuleError, match=message):
        cr.gradient(lambda a, b: a * b, *args, **options)


def test_a_pullback_may_leave_jit():
    f = with_pullback(lambda x: x * x, lambda dy, x: 6 * dy * x)
    assert jax.jit(lambda x: jax.vjp(f, x))(2.0)[1](1.0) == (12,)
