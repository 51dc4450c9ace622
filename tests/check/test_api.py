import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from chainrax import test_rrule
from chainrax.layers import Chain, Dense, astype, freeze
from examples.l2_rule import make_chain, penalty
from tests.check.gradient_cases import _rule

X = np.float32([0.5, -1.5])


def dense_rule(make_tangent, on=Dense):
    f = cr.custom_rule(penalty.primal)
    f.def_rrule(on=on)(lambda m: (f(m), lambda dy: (make_tangent(m, dy),)))
    return f


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_a_penalty_on_a_dense_and_a_chain(dtype):
    with jax.enable_x64(dtype == jnp.float64):
        chain = astype(make_chain(), dtype)
        test_rrule(penalty, chain)
        test_rrule(penalty, chain[0])
        with pytest.raises(AssertionError, match=r"args\[0\]\.weight .*factor of 2"):
            test_rrule(
                dense_rule(lambda m, dy: cr.Tangent(weight=dy * m.weight)), chain[0]
            )


@pytest.mark.parametrize(
    ("kind", "tangent", "path", "fix"),
    [
        (Chain, [cr.Tangent(), cr.Tangent()], "args[0]", "Tangent(layers=[...])"),
        (
            Chain,
            cr.Tangent(cr.Tangent(), cr.Tangent()),
            "args[0]",
            "Tangent(layers=[...])",
        ),
        (Dense, cr.Tangent(wieght=1.0), "args[0]", "Did you mean 'weight'"),
        (Dense, cr.Tangent(weight=np.ones((2, 3))), "args[0].weight", "Transpose"),
        (Dense, cr.Tangent(activation=1.0), "args[0].activation", "NoTangent()"),
    ],
)
def test_a_malformed_tangent_is_a_finding(kind, tangent, path, fix):
    model = make_chain() if kind is Chain else make_chain()[0]
    (finding,) = cr.check_rrule(dense_rule(lambda m, dy: tangent, kind), model).findings
    assert finding.path == path
    assert fix in finding.message


def kinds(report):
    return [finding.kind for finding in report.findings]


def sine(rrule=None, frule=None):
    f = cr.custom_rule(jnp.sin)
    if rrule:
        f.def_rrule(rrule)
    if frule:
        f.def_frule(frule)
    return f


def right(x):
    return jnp.sin(x), lambda dy: dy * jnp.cos(x)


def on_host(x):
    return jax.pure_callback(np.cos, x, x)


@pytest.mark.parametrize(
    ("f", "kind"),
    [
        (sine(), "unused"),
        (sine(lambda x: (jnp.sin(x) + 1e-3, right(x)[1])), "value"),
        (sine(lambda x: (jnp.sin(x), lambda dy: 1 / 0)), "crash"),
        (sine(lambda x: (jnp.sin(x), lambda dy: dy * np.cos(x))), "jit"),
        (sine(lambda x: (jnp.sin(x), lambda dy: dy * on_host(x))), "vmap"),
        (sine(right, lambda p, t: (jnp.sin(p[0]), t[0])), "adjoint"),
        (
            sine(lambda x: (jnp.sin(x), lambda dy: jnp.clip(dy * jnp.cos(x), -5, 5))),
            "nonlinear",
        ),
    ],
)
def test_the_contract(f, kind):
    assert kinds(cr.check_rrule(f, X)) == [kind]


def test_forward_mode():
    cr.test_scalar(cr.scalar_rule(lambda y, x: jnp.cos(x))(jnp.sin), 2)
    cr.test_scalar(cr.scalar_rule(lambda y, x: jnp.cos(x))(jnp.sin), 1 + 2j)
    wrong = sine(right, lambda p, t: (jnp.sin(p[0]), -t[0] * jnp.cos(p[0])))
    with pytest.raises(AssertionError, match="sign is wrong"):
        cr.test_frule(wrong, X)


def test_second_order():
    stale = sine(
        lambda x: (jnp.sin(x), lambda dy: dy * cr.ignore_derivatives(jnp.cos(x)))
    )
    assert cr.check_rrule(stale, X).ok
    assert cr.check_rrule(sine(right), X, order=2).ok
    assert "second order" in cr.check_rrule(stale, X, order=2).findings[0].message


def test_options():
    f = _rule(
        lambda p: p["a"] * p["b"],
        lambda p, g: (
            {"a": g * p["b"], "b": g * p["a"] * jnp.array([1, 1.01], g.dtype)},
        ),
    )
    point = {"a": X, "b": X}
    assert not cr.check_rrule(f, point)
    for options in [
        {"fixed": ["args[0]['b']"]},
        {"fixed": "*['b']"},
        {"fixed": "b"},
        {"fixed": lambda path: "'b'" in path},
        {"rtol": 0.02},
        {"atol": 0.1},
        {"cotangent": np.float32([1, 0])},
        {"directions": (cr.Tangent(b=np.float32([1, 0])),)},
        {"directions": cr.Tangent(b=np.float32([1, 0]))},
    ]:
        assert cr.check_rrule(f, point, **options), options
    assert not cr.check_rrule(f, point, directions=(cr.Tangent(b=np.float32([0, 1])),))
    assert cr.check_rrule(f, point, fixed=["args[0]"]).status == "inconclusive"
    assert cr.check_rrule(lambda x, *, n: x**n, X, kwargs={"n": 3})
    with pytest.raises(ValueError, match="matches no leaf"):
        cr.check_rrule(f, point, fixed=["args[0].c"])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: cr.check_rrule(X, jnp.sin), r"Write check_rrule\(f, \*args\)"),
        (lambda: cr.check_rrule(jnp.sin, X, order=3), "order must be one of 1, 2"),
        (lambda: cr.check_rrule(jnp.sin, X, atol=-1), "atol must be a number from 0"),
        (lambda: cr.check_rrule(jnp.sin, X, rtol="1"), "rtol must be a number from 0"),
        (lambda: cr.check_rrule(jnp.sin, X, kwargs=[1]), "kwargs must be a dict"),
        (
            lambda: cr.check_rrule(jnp.sin, X, cotangent=X[:1]),
            "check_rrule: in cotangent=, the tangent for output has shape",
        ),
        (
            lambda: cr.check_rrule(jnp.sin, X, directions=X * np.nan),
            r"in directions=, the tangent for args\[0\] must be finite",
        ),
        (lambda: cr.check_rrule(jnp.sin, X, structure=cr.Symmetric), "parentheses"),
        (lambda: cr.check_frule(jnp.sin, X, seed=-1), "seed must be an integer"),
        (lambda: jax.jit(lambda x: cr.test_rrule(jnp.sin, x))(X), "outside jit"),
        (lambda: cr.test_approx(cr.Tangent(v=1.0), {"w": 1.0}), "has the field 'v'"),
        (lambda: cr.test_approx({"n": 1}, {"n": 2}), r"\['n'\] is 1, but expected 2"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises((TypeError, ValueError, AssertionError), match=message):
        action()


def test_frozen_layers_are_left_alone():
    first, second = make_chain()
    report = cr.check_rrule(Chain(freeze(first), second), np.float32([1, 2, 3]))
    assert report.ok
    assert "Frozen layers" in report.notes[0]


def test_a_missing_derivative_is_noted():
    f = cr.custom_rule(lambda a, b: a * b)
    f.def_rrule(lambda a, b: (a * b, lambda dy: (dy * b, cr.not_implemented())))
    report = cr.check_rrule(f, 1.0, 2.0)
    assert report.ok
    assert "args[1]" in report.notes[0]


def test_a_function_that_cannot_be_traced():
    right, wrong = (_rule(jnp.square, lambda x, g, n=n: (n * g * x,)) for n in (2, 3))

    def f(x):
        return right(x) if x > 0 else wrong(x)

    assert [cr.check_rrule(f, x).status for x in (1.0, -1.0)] == ["pass", "fail"]


def test_a_callable_pytree_is_perturbed_too():
    layer = Dense(jnp.ones((2, 1)), activation=_rule(jnp.sin, lambda x, g: (g,)))
    assert [f.path for f in cr.check_rrule(layer, X).findings] == [
        "self.weight",
        "args[0]",
    ]


def test_the_configuration_is_left_alone():
    cr.test_rrule(jnp.sin, X)
    assert jnp.ones(1).dtype == jnp.float32
    assert test_rrule.__test__ is False


def test_rand_tangent_and_test_approx():
    layer = make_chain()[0]
    tangent = cr.rand_tangent(layer, seed=1)
    cr.test_approx(tangent, cr.rand_tangent(layer, seed=1))
    cr.test_approx(cr.Tangent(weight=cr.Thunk(lambda: layer.weight)), layer)
    cr.test_approx(cr.ZeroTangent(), cr.zero_tangent(layer))
    with pytest.raises(AssertionError, match=r"value\.bias at \[\d\] is 0"):
        cr.test_approx(cr.Tangent(weight=tangent.weight), tangent)
    with pytest.raises(AssertionError, match="has shape"):
        cr.test_approx(jnp.ones(2), jnp.ones(3))
    with pytest.raises(AssertionError, match="structure"):
        cr.test_approx({"a": 1.0}, {"b": 1.0})


def test_an_overflow_in_the_users_precision():
    f = _rule(lambda x: jnp.log(x), lambda x, g: (g * x * x / x**2 / x,))
    g = _rule(lambda x: x, lambda x, g: (g * x * 8 / x / 8,))
    assert kinds(cr.check_rrule(f, jnp.float16(900))) == ["nan"]
    assert kinds(cr.check_rrule(g, jnp.float16(30_000))) == ["overflow"]


def test_faults_that_jax_never_sees():
    f = cr.custom_rule(lambda x, n: x * n)
    f.def_rrule(lambda x, n: (f(x, n), lambda dy: (dy * n, dy * x)))
    assert [(x.kind, x.path) for x in cr.check_rrule(f, 1.0, 2).findings] == [
        ("constant", "args[1]")
    ]
    wrong = sine(right, lambda p, t: (jnp.cos(p[0]), t[0] * jnp.cos(p[0])))
    assert kinds(cr.check_frule(wrong, X)) == ["value"]


def test_a_selective_rule_gets_the_check_of_constants():
    f = cr.custom_rule(lambda x, n: x * n)
    f.def_rrule(
        lambda x, n: (x * n, lambda dy, wanted: (dy * n, dy * x)), selective=True
    )
    assert kinds(cr.check_rrule(f, 2.0, 3)) == ["constant"]


def test_only_a_failure_of_a_whole_loss_points_to_the_audit():
    wrong = _rule(jnp.sin, lambda x, dy: (dy,))
    assert "cr.audit(f, *args)" in str(cr.check_rrule(lambda x: wrong(x).sum(), X))
    assert "audit" not in str(cr.check_rrule(wrong, X))


@pytest.mark.parametrize("wrong", [lambda y: (y, y), lambda y: y[:1]])
@pytest.mark.parametrize("check", [cr.check_rrule, cr.check_frule])
def test_a_result_of_another_structure_is_named(check, wrong):
    if check is cr.check_rrule:
        f = jax.custom_vjp(lambda x: wrong(jnp.sin(x)))
        f.defvjp(lambda x: (jnp.sin(x), x), lambda x, dy: (dy * jnp.cos(x),))
    else:
        f = jax.custom_jvp(jnp.sin)
        f.defjvp(lambda x, dx: (wrong(jnp.sin(*x)), wrong(jnp.cos(*x) * dx[0])))
    (finding,) = check(f, X).findings
    if getattr(jax.config, "jax_custom_vjp3", False):  # Then JAX itself refuses it.
        assert (finding.status, finding.kind) == ("fail", "crash")
        assert re.search(r"float32\[2\]|PyTreeDef", finding.message)
    else:
        assert (finding.status, finding.kind) == ("fail", "structure")
        assert "float32[2]" in finding.message


@pytest.mark.parametrize("in_callback", [False, True])
def test_a_function_that_is_not_repeatable_is_no_fault_of_the_rule(in_callback):
    rng = np.random.default_rng(0)

    def dropout(x):
        return x * (rng.random(x.shape) < 0.5).astype(x.dtype)

    def f(x):
        if in_callback:
            return jax.pure_callback(dropout, x, x, vmap_method="sequential")
        return dropout(x)

    report = cr.check_rrule(_rule(f, lambda x, dy: (dy / 2,)), np.ones(12, "f4"))
    assert (report.status, kinds(report)) == ("inconclusive", ["unrepeatable"])


@pytest.mark.parametrize("who", ["rule", "reference"])
def test_chance_in_other_code_is_named(who):
    rng = np.random.default_rng(0)

    def shaken(x):
        def shake(x):
            return (x * rng.uniform(0.7, 1.3, x.shape)).astype(x.dtype)

        return jax.pure_callback(shake, x, x, vmap_method="sequential")

    if who == "rule":
        report = cr.check_rrule(
            _rule(jnp.sin, lambda x, g: (g * shaken(jnp.cos(x)),)), X
        )
    else:
        report = cr.check_rrule(jnp.sin, X, reference=lambda x: shaken(jnp.sin(x)))
    assert kinds(report) == ["unrepeatable"]
    assert f"the {who} is not repeatable" in str(report)


def test_another_result_under_vmap_is_located():
    def pullback(x, dy):
        # Given a whole batch, it takes the last element of the last example.
        last = jax.pure_callback(
            lambda g: np.full_like(g, np.ravel(g)[-1]),
            dy,
            dy,
            vmap_method="expand_dims",
        )
        return (last,)

    f = _rule(lambda x: 1 * x, pullback)
    (finding,) = cr.check_rrule(f, X[:1]).findings
    assert (finding.kind, finding.path, finding.index) == ("vmap", "args[0]", (0,))
    assert finding.actual == -finding.expected


def test_a_function_that_needs_too_much_memory():
    def table(x):
        return x[0] * jnp.ones((2**24, 2**24), x.dtype)  # Beyond any address space.

    assert kinds(cr.check_rrule(table, X)) == ["memory"]
    assert kinds(cr.check_rrule(jnp.sin, X, reference=table)) == ["memory"]


@pytest.mark.parametrize(
    "error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 80 GiB")]
)
def test_a_lack_of_memory_is_no_fault_of_the_rule(error):
    def pullback(dy):
        raise error

    report = cr.check_rrule(sine(lambda x: (jnp.sin(x), pullback)), X)
    assert (report.status, kinds(report)) == ("inconclusive", ["memory"])


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (2, "fail")])
def test_a_rule_that_writes_to_a_ref(factor, status):
    last = jax.new_ref(jnp.zeros(2))

    def pullback(x, dy):
        last[...] = dy
        return (factor * last[...] * jnp.cos(x),)

    assert cr.check_rrule(_rule(jnp.sin, pullback), X).status == status


def test_a_ref_as_an_argument():
    cr.test_rrule(lambda x, scale: scale[...] * x, X, jax.new_ref(jnp.ones(2)))
