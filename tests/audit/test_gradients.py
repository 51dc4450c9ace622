"""Each gradient is judged as the program takes it, and each rule as it is used."""

import functools
import inspect

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.custom_derivatives import SymbolicZero, linear_call
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import chainrax as cr
from chainrax._audit.whole import trial

pytestmark = pytest.mark.usefixtures("standard_promotion")
slow = pytest.mark.slow
X = np.float32([0.4, -1.1, 0.9])
WEIGHTS = np.float32([1.2, 0.5, -0.7])
AT_ZERO = np.float32([0.4, 0.0, 0.9])
MATRIX = np.float32([[2, 0.7, -0.3], [0.2, 1.6, 0.5], [-0.5, 0.1, 2.5]])


def cases(table, quick):
    return [pytest.param(name, marks=[slow] * (name not in quick)) for name in table]


def weighted(f):
    return lambda x: jnp.sum(f(x) * WEIGHTS)


def exprel(x):
    """(exp(x) - 1) / x. Its special case has the right value, and a slope of 0."""
    return jnp.where(x == 0, 1.0, jnp.expm1(x) / jnp.where(x == 0, 1.0, x))


def on_devices(f, **options):
    mesh = jax.make_mesh((3,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(
        f, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"), **options
    )


def on_an_explicit_mesh(f):
    def program(x):
        with jax.set_mesh(jax.make_mesh((3,), ("i",))):
            return jax.jit(jax.grad(lambda x: f(x).sum()))(
                jax.device_put(x, jax.P("i"))
            )

    return program


def averaged(f):
    return jax.grad(lambda x: jax.lax.pmean(f(x).sum(), "i"))


def eagerly_branching(f):
    return jax.grad(lambda x: weighted(f)(x) if x[0] > 0 else -x.sum())


def through_nnx(f):
    return lambda x: nnx.grad(lambda p: weighted(f)(p[...]))(nnx.Param(jnp.asarray(x)))


def in_while(f):
    return lambda x: jax.lax.while_loop(
        lambda s: s[0] < 1, lambda s: (s[0] + 1, f(s[1])), (0, x)
    )[1]


FORMS = {
    "grad": lambda f: jax.jit(jax.grad(weighted(f))),
    "eager": eagerly_branching,
    "jvp": lambda f: jax.jacfwd(in_while(f)),
    "vjp": lambda f: lambda x: jax.vjp(jax.checkpoint(f), x)[0],
    "linearize": lambda f: lambda x: jax.linearize(f, x)[0],
    "scan": lambda f: jax.grad(weighted(lambda x: jax.lax.map(f, x))),
    "vmap": lambda f: jax.vmap(jax.grad(f)),
    "equinox": lambda f: lambda x: eqx.filter_grad(weighted(f))(jnp.asarray(x)),
    "nnx": through_nnx,
    "shard_map inside": lambda f: jax.jit(jax.grad(weighted(on_devices(f)))),
    "shard_map outside": lambda f: jax.jit(on_devices(averaged(f))),
    "pmap": lambda f: jax.pmap(averaged(f), "i"),
    "named vmap": lambda f: jax.vmap(averaged(f), axis_name="i"),
    "explicit mesh": on_an_explicit_mesh,
}


@pytest.mark.parametrize("form", cases(FORMS, ["grad", "jvp"]))
def test_a_special_case_without_its_slope_is_found_with_its_line(form):
    program = FORMS[form](exprel)
    result = cr.audit(program, AT_ZERO)
    jax.tree.map(np.testing.assert_allclose, result.value, program(AT_ZERO))
    (report,) = result.reports
    assert (result.status, report.status) == ("fail", "fail"), result
    line = inspect.getsourcelines(exprel)[1] + 2
    assert f"test_gradients.py:{line} (exprel)" in report.findings[0].message
    assert cr.audit(program, X).status == "pass"


def test_the_function_runs_once_and_the_result_is_the_same():
    def program(rng):
        return jax.grad(lambda x: jnp.sum(jnp.sin(x) * rng.normal(size=3)))(
            X
        ), rng.random()

    result = cr.audit(program, np.random.default_rng(0))
    jax.tree.map(
        np.testing.assert_array_equal, result.value, program(np.random.default_rng(0))
    )
    assert [x.status for x in result.gradients] == ["pass"]


def half_turn(w, slope_at_zero):
    """The vector part of a quaternion. Its general branch has poles that cancel."""
    angle = jnp.sqrt(jnp.where(w @ w == 0, 1, w @ w))
    return jnp.where(w @ w == 0, slope_at_zero * w, jnp.sin(angle / 2) * w / angle)


def box_cox(x):
    """Near 0, cancellation takes half the digits of its general branch."""
    return jnp.where(x == 0, np.log(2).item(), (2**x - 1) / jnp.where(x == 0, 1, x))


PLAIN = {
    "poles that cancel": (lambda x: half_turn(x - AT_ZERO, 0.0), "fail"),
    "poles that cancel, right": (lambda x: half_turn(x - AT_ZERO, 0.5), "pass"),
    "lost digits": (box_cox, "fail"),
    "a sign that cancels a kink": (lambda x: jnp.sign(x) * jnp.log1p(abs(x)), "fail"),
    "signs that cancel": (lambda x: jnp.sign(x) ** 2 * x, "fail"),
    "a sign that stays": (lambda x: jnp.sign(x) + x + abs(x), "pass"),
    "kinks that cancel": (lambda x: jax.nn.relu(x) - jax.nn.relu(-x), "fail"),
    "a true kink": (lambda x: jnp.tanh(jnp.maximum(x, 0) + abs(x)), "pass"),
    "a branch": (
        lambda x: jax.lax.cond(x[1] == 0, jnp.zeros_like, lambda x: x * x[1], x),
        "fail",
    ),
    "a tie in a median": (
        lambda x: jnp.median(jnp.stack([x[1], x[0] - 0.4, x[2] - 0.9])),
        "pass",
    ),
    "a jump": (lambda x: jnp.sin(x + (x > 0)), "pass"),
    "a series": (jnp.sinc, "pass"),
    "its slope": (jax.vmap(jax.grad(jnp.sinc)), "pass"),
    "a mask of the largest": (lambda x: x * (x == x.max()), "pass"),
    "stored factors": (lambda x: jnp.linalg.solve(MATRIX + jnp.diag(x), x), "pass"),
    "an infinite slope": (
        lambda x: jnp.sqrt(x + np.float32([1, 0, 1])),
        "inconclusive",
    ),
    "complex": (lambda x: abs(jnp.fft.fft(jax.nn.softplus(x) * (1 + 2j))), "pass"),
    "bfloat16": (lambda x: jax.nn.softplus(x.astype("bfloat16")), "pass"),
    "bfloat16, wrong": (lambda x: exprel(x.astype("bfloat16")), "fail"),
    "chaos": (
        lambda x: jax.lax.fori_loop(0, 25, lambda _, y: 3.9 * y * (1 - y), x / 2 + 0.1),
        "pass",
    ),
    "a small part": (lambda x: jnp.sin(x) + 1e-3 * exprel(x), "fail"),
    "a large value": (lambda x: 1e9 + exprel(x), "fail"),
}


@pytest.mark.parametrize("name", cases(PLAIN, ["kinks that cancel", "a true kink"]))
def test_plain_jax(name):
    f, status = PLAIN[name]
    result = cr.audit(jax.grad(weighted(f)), AT_ZERO)
    assert result.status == status, result


@slow
def test_newton_steps_by_conjugate_gradients():
    def energy(x):
        return jnp.sum(jnp.cosh(MATRIX @ x))

    def step(x):
        def curvature(v):
            return jax.jvp(jax.grad(energy), (x,), (v,))[1]

        return x - jax.scipy.sparse.linalg.cg(curvature, jax.grad(energy)(x))[0]

    result = cr.audit(jax.jit(jax.grad(weighted(step))), X)
    assert result.ok, result


@slow
def test_a_linearization_that_only_reverse_mode_can_use():
    def program(x):
        linear = jax.linearize(on_the_sphere(1.0), x)[1]
        return jax.linear_transpose(linear, x)(WEIGHTS)

    assert cr.audit(program, X).ok


@slow
@pytest.mark.parametrize("slip", [1.0, 1.02j])
def test_a_complex_argument(slip):
    square = primitive("square", lambda z: z * z)
    ad.defjvp(square, lambda dz, z: slip * 2 * z * dz)
    loss = weighted(lambda z: abs(square.bind(z) + 1))
    assert cr.audit(jax.grad(loss), X * (1 + 1j)).ok == (slip == 1)


def test_a_nan_in_one_step_of_many_fails_with_its_source():
    def distance(x):
        return jnp.sqrt(jnp.sum(x**2))

    points = np.tile(np.float32(np.arange(-700, 300)), (2, 1)).T
    result = cr.audit(lambda: jax.lax.map(jax.grad(distance), points))
    assert np.isnan(result.value).sum() == 2
    (finding,) = result.reports[0].findings
    assert (finding.status, finding.kind) == ("fail", "nan")
    assert "sqrt" in finding.message
    assert "(distance)" in finding.message


@slow
def test_a_rule_that_is_right_once_and_nan_when_differentiated_again():
    cube = jax.custom_jvp(lambda x: x**3)
    cube.defjvps(
        lambda dx, y, x: (3 * x**2 + jnp.sqrt(jnp.maximum(x - 9, 0) ** 2)) * dx
    )
    assert cr.audit(jax.grad(cube), 1.0).ok
    assert cr.audit(jax.grad(jax.grad(cube)), 1.0).status == "fail"


def primitive(name, f):
    p = Primitive(name)
    p.def_impl(f)
    p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(p, mlir.lower_fun(f, multiple_results=False))
    return p


def by_jvp_rule(slip):
    p = primitive("quartic", lambda x: x**4)
    ad.defjvp(p, lambda dx, x: slip * 4 * x**3 * dx)
    return p.bind


def by_transpose_rule(slip):
    p = primitive("product", lambda x: MATRIX @ x)
    ad.deflinear2(p, lambda dy, x: [slip * dy @ MATRIX])
    return p.bind


def by_linear_call(slip):
    return lambda x: linear_call(jnp.matmul, lambda a, dy: slip * dy @ a, MATRIX, x)


def by_linear_solve(slip):
    inverse = np.linalg.inv(MATRIX)
    solves = lambda _, b: inverse @ b, lambda _, b: slip * b @ inverse
    return lambda b: jax.lax.custom_linear_solve(lambda x: MATRIX @ x, b, *solves)


def by_root(slip):
    return lambda y: jax.lax.custom_root(
        lambda x: jnp.sinh(x) - y,
        y,
        lambda f, x: jnp.arcsinh(y),
        lambda g, b: slip * b / g(jnp.ones(3)),
    )


def by_branch_for_zero_tangent(slip):
    product = jax.custom_jvp(jnp.multiply)

    def jvp(primals, tangents):
        (x, y), (dx, dy) = primals, tangents
        if isinstance(dy, SymbolicZero):
            return x * y, slip * dx * y
        return x * y, x * dy + (0 if isinstance(dx, SymbolicZero) else dx * y)

    product.defjvp(jvp, symbolic_zeros=True)
    return lambda x: product(x, WEIGHTS)


def by_branch_for_zero_cotangent(slip):
    @cr.custom_rule
    def powers(x):
        return x**2, x**3

    both = jax.custom_vjp(powers.primal)

    def backward(x, cotangents):
        first, second = (0 if isinstance(c, SymbolicZero) else c for c in cotangents)
        factor = slip if isinstance(cotangents[1], SymbolicZero) else 1
        return (factor * 2 * x * first + 3 * x**2 * second,)

    both.defvjp(lambda x: (both(x.value), x.value), backward, symbolic_zeros=True)
    return lambda x: both(x)[0]


def by_nnx(slip):
    @nnx.custom_vjp
    def wave(x):
        return jnp.sin(x)

    wave.defvjp(lambda x: (wave(x), x), lambda x, g: (slip * g[1] * jnp.cos(x),))
    return wave


def by_axis_name(slip):
    share = jax.custom_vjp(lambda x: x * jax.lax.psum(x, "i"))

    def backward(x, dy):
        return (slip * (dy * jax.lax.psum(x, "i") + jax.lax.psum(dy * x, "i")),)

    share.defvjp(lambda x: (share(x), x), backward)
    return jax.vmap(share, axis_name="i")


def by_closure(slip):
    def f(x):
        scale = jax.lax.stop_gradient(jnp.cos(jnp.asarray(WEIGHTS)))
        times = jax.custom_vjp(lambda x: scale * x)
        times.defvjp(lambda x: (scale * x, None), lambda _, dy: (slip * scale * dy,))
        return times(x)

    return f


def on_the_sphere(slip):
    def value(u):
        return u * u[0]

    def backward(u, dy):
        (du,) = jax.vjp(value, u)[1](slip * dy)
        return (du - (du @ u) * u,)

    rule = jax.custom_vjp(value)
    rule.defvjp(lambda u: (value(u), u), backward)
    return lambda x: rule(x / jnp.linalg.norm(x))


def with_stored_inverse(slip):
    solve = jax.custom_jvp(lambda a, inverse, b: inverse @ b)

    @solve.defjvp
    def _(primals, tangents):
        (_, inverse, b), (da, _, db) = primals, tangents
        return inverse @ b, inverse @ (db - slip * da @ inverse @ b)

    def f(x):
        a = MATRIX + jnp.outer(x, x)
        return solve(a, jnp.linalg.inv(jax.lax.stop_gradient(a)), x)

    return f


def up_to_a_constant(slip):
    """It answers for the value less its mean, which is all that a softmax sees."""
    scores = jax.custom_jvp(lambda x: x**2)
    scores.defjvps(lambda dx, y, x: slip * 2 * (x * dx - jnp.mean(x * dx)))
    return lambda x: jax.nn.softmax(scores(x))


RULES = {
    f.__name__: f
    for f in [
        by_jvp_rule,
        by_transpose_rule,
        by_linear_call,
        by_linear_solve,
        by_root,
        by_branch_for_zero_tangent,
        by_branch_for_zero_cotangent,
        by_nnx,
        by_axis_name,
        by_closure,
        on_the_sphere,
        up_to_a_constant,
        with_stored_inverse,
    ]
}


@pytest.mark.parametrize(("slip", "status"), [(1.0, "pass"), (1.02, "fail")])
@pytest.mark.parametrize("name", cases(RULES, ["by_transpose_rule", "on_the_sphere"]))
def test_each_kind_of_derivative_is_judged_as_it_is_used(name, slip, status):
    result = cr.audit(jax.jit(jax.grad(weighted(RULES[name](slip)))), X)
    assert result.status == status, result
    assert status in [x.status for x in result.reports if "gradient" not in x.name]
    if name == "on_the_sphere" and status == "pass":
        assert "right as the program uses it" in str(result)
    if name == "by_transpose_rule" and status == "fail":
        assert result.reports[0].findings[0].error == pytest.approx(0.02, 1e-3)


def product_wrong_in(second):
    rule = jax.custom_vjp(jnp.multiply)
    rule.defvjp(
        lambda x, y: (x * y, (x, y)), lambda s, dy: (dy * s[1], second * dy * s[0])
    )
    return rule


def wrong_when_large():
    square = jax.custom_jvp(jnp.square)
    square.defjvps(lambda dx, y, x: jnp.where(x > 5, 3, 2) * x * dx)
    return square


def unordered(x):
    """Its pullback is right only for a cotangent whose elements are equal."""
    flip = jax.custom_vjp(lambda x: x[::-1])
    flip.defvjp(lambda x: (x[::-1], None), lambda _, dy: (dy,))
    return flip(x)


def with_a_wrong_second_output(x):
    powers = jax.custom_jvp(lambda x: (x**2, x**3))
    powers.defjvp(lambda x, dx: (powers(*x), (2 * x[0] * dx[0], x[0] ** 2 * dx[0])))
    return powers(x)


HIDDEN = {
    "a small output": lambda x: (
        jnp.array([1, 1e-7])
        @ jnp.sin(jnp.stack(with_a_wrong_second_output(x)))
        @ WEIGHTS
    ),
    "silent": lambda x: 0 * on_the_sphere(1.02)(x).sum() + x @ x,
    "small": lambda x: 1e-12 * on_the_sphere(1.02)(x).sum() + x @ x,
    "silent primitive": lambda x: 0 * by_jvp_rule(1.02)(x).sum() + x @ x,
    "small primitive": lambda x: 1e-12 * by_jvp_rule(1.02)(x).sum() + x @ x,
    "a still argument": lambda x: product_wrong_in(2)(x, 1 + 0 * x).sum(),
    "masked": lambda x: (wrong_when_large()(9 * x) * np.float32([1, 1, 0])).sum(),
    "equal cotangents": lambda x: unordered(x).sum(),
}


@pytest.mark.parametrize("name", cases(HIDDEN, ["silent"]))
def test_a_fault_that_the_gradient_hides_still_fails(name):
    result = cr.audit(jax.grad(HIDDEN[name]), X)
    assert result.status == "fail", result


@slow
def test_a_fault_at_other_inputs_is_not_excused_by_a_right_gradient():
    square = wrong_when_large()
    result = cr.audit(lambda x: (jax.grad(weighted(square))(x), square(9 * x)), X)
    assert [x.status for x in (*result.reports, *result.gradients)] == ["fail", "pass"]


@jax.custom_jvp
def snap(x):
    return jnp.round(4 * x) / 4


snap.defjvps(lambda dx, y, x: dx)
clip = functools.partial(cr.hook, lambda dx: jnp.clip(dx, -0.1, 0.1))
MEANT = {
    "target": lambda x: x - jax.lax.stop_gradient(jnp.sin(x)),
    "straight through": lambda x: x + jax.lax.stop_gradient(jnp.round(x) - x),
    "in a loop": lambda x: jax.lax.fori_loop(
        0, 3, lambda _, y: x * jax.lax.stop_gradient(y), x
    ),
    "ignored": snap,
    "hook": clip,
}


@pytest.mark.parametrize("name", cases(MEANT, ["ignored"]))
def test_what_is_meant_neither_fails_nor_blinds(name):
    def status(before, after):
        first, second = by_jvp_rule(before), by_transpose_rule(after)
        loss = weighted(lambda x: second(MEANT[name](first(x))))
        return cr.audit(jax.grad(loss), X, ignore=snap).status

    assert [status(1, 1), status(1.02, 1), status(1, 1.02)] == ["pass", "fail", "fail"]


def test_a_surrogate_gets_the_line_that_ignores_it_or_is_held_to_a_reference():
    program = jax.grad(weighted(snap))
    assert 'ignore="snap"' in str(cr.audit(program, X))
    assert cr.audit(program, X, reference={snap: lambda x: x}).ok
    assert cr.audit(program, X, reference={"snap": jnp.tanh}).status == "fail"
    with pytest.raises(TypeError, match="reference must map each rule to a function"):
        cr.audit(program, X, reference=jnp.tanh)


def test_a_gradient_can_be_ignored_by_its_name_only():
    program = jax.grad(exprel)
    assert cr.audit(program, 0.0, ignore="gradient of exprel").ok
    assert cr.audit(program, 0.0, ignore=__name__).status == "fail"


def test_a_model_that_is_too_large_is_named_and_not_passed(monkeypatch):
    monkeypatch.setattr(trial, "_memory", lambda: 100)
    result = cr.audit(jax.grad(weighted(jnp.sin)), X)
    assert (result.status, result.reports[0].status) == ("inconclusive", "unchecked")
    assert "too large to check whole" in result.reports[0].reason


@slow
def test_a_callback_with_an_effect_is_not_repeated():
    calls = []

    def logged(x):
        jax.experimental.io_callback(calls.append, None, jax.lax.stop_gradient(x))
        jax.debug.callback(calls.append, x)
        return jnp.sin(x).sum()

    assert cr.audit(jax.grad(jax.jit(logged)), X).status != "fail"
    assert len(calls) == 2


@slow
@pytest.mark.xfail(
    getattr(jax.config, "jax_custom_vjp3", False),
    reason="under this flag JAX itself refuses such a rule",
    raises=jax.errors.TracerArrayConversionError,
    strict=True,
)
def test_a_rule_that_needs_concrete_values():
    sine = jax.custom_vjp(lambda x: jnp.asarray(np.sin(x)))
    sine.defvjp(lambda x: (sine(x), x), lambda x, dy: (dy * jnp.cos(x),))
    assert cr.audit(jax.grad(weighted(sine)), X).ok


@slow
def test_a_linen_rule_whose_first_call_draws_the_parameters():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            def apply(dense, x):
                return dense(x)

            forward = functools.partial(nn.vjp, apply)
            rule = nn.custom_vjp(apply, forward, lambda pullback, dy: pullback(dy))
            return rule(nn.Dense(3), x)

    def program():
        parameters = Model().init(jax.random.key(0), X)
        return jax.grad(weighted(lambda x: Model().apply(x, X)))(parameters)

    assert cr.audit(program).ok


@slow
def test_a_guard_that_no_cotangent_reaches():
    both = jax.custom_jvp(lambda *xs: xs)
    both.defjvp(lambda xs, dxs: (xs, dxs))
    guard = eqx.internal.nondifferentiable_backward
    loss = weighted(lambda x: both(jnp.sin(x), guard(x))[0])
    expected = jax.grad(jax.jit(loss))(X)
    result = cr.audit(jax.grad(jax.jit(loss)), X)
    np.testing.assert_array_equal(result.value, expected)
    assert result.ok, result


@slow
def test_the_worst_rule_is_printed_first():
    slight, gross = by_jvp_rule(1.02), by_transpose_rule(1.5)
    text = str(cr.audit(jax.grad(weighted(lambda x: gross(slight(x)))), X))
    assert text.index("(50% off)") < text.index("(2% off)")
