import re

import jax
import jax.numpy as jnp
import pytest

import chainrax as cr
from chainrax.layers import Chain, Dense, freeze


@cr.custom_rule
def double(x):
    return 2 * x


double.def_rrule(lambda x: (double(x), lambda dy: 2 * dy.astype(jnp.float32)))


@cr.scalar_rule(lambda y, x: 0.5 / y)
def root(x):
    return jnp.sqrt(x)


def kinds(report):
    return [finding.kind for finding in report.findings]


def test_a_hook_works_under_jit_and_vmap():
    def f(x):
        return 5 * x * cr.hook(lambda dx: jnp.clip(dx, -1, 1), x)

    assert jax.jit(jax.vmap(jax.grad(f)))(jnp.array([0.125, 2])).tolist() == [1.25, 11]
    assert jax.jacfwd(f)(2.0) == 20
    with pytest.raises(TypeError, match=r"hook\(fn, x\)"):
        cr.hook(1.0, abs)


def test_show_gradient_prints_each_cotangent(capsys):
    def f(x):
        return cr.show_gradient({"x": x, "n": 1}, "in {braces}")["x"] ** 2

    jax.jit(jax.vmap(jax.grad(f)))(jnp.array([1.0, 2.0])).block_until_ready()
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "in {braces}['x']: float32[], norm 2: 2.",
        "in {braces}['x']: float32[], norm 4: 4.",
    ]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, jax.vmap])
def test_rules_are_listed_in_the_order_of_the_backward_pass(wrap):
    inner = wrap(lambda x: root(double(x)))
    x = jnp.array([2.0])
    jax.grad(lambda x: inner(x).sum())(x)
    report = cr.explain(lambda p: inner(p["x"]).sum(), {"x": x})
    assert [step.rule for step in report.steps] == ["root", "double"]
    assert [step.returned[0].norm for step in report.steps] == [0.25, 0.5]
    assert "args[0]['x']: float32[1], norm 0.5" in str(report)
    assert not report.findings


def test_rules_in_a_scan_and_stock_rules_are_listed():
    @jax.custom_vjp
    def stock(x):
        return x

    stock.defvjp(lambda x: (x, None), lambda _, dy: (dy,))

    def f(x):
        return stock(jax.lax.scan(lambda c, _: (double(c), None), x, length=2)[0])

    steps = cr.explain(f, 1.0).steps
    assert [step.rule for step in steps] == ["stock", "double", "double"]


def test_a_function_that_branches_on_values_is_explained_too():
    report = cr.explain(lambda x: root(x) if x >= 0 else x, 0.0)
    assert [step.rule for step in report.steps] == ["root"]
    assert kinds(report) == ["nonfinite"]


@pytest.mark.parametrize(
    ("f", "text"),
    [
        (
            lambda x: root(x - 1).sum(),
            "first infinity of the backward pass comes from root",
        ),
        (lambda x: (x / jnp.std(x)).sum(), "forward pass gets its first infinity"),
        (lambda x: jax.nn.relu(-double(x)).sum(), "all zeros at relu"),
        (lambda x: (jax.nn.relu(-x) + x**2).sum(), "dead relu"),
        (lambda x: x.astype(jnp.float16).sum(), "from float32 to float16"),
        (lambda x: double(x.astype(jnp.float16)).sum(), "in the rule of double"),
    ],
)
def test_faults_are_blamed(f, text):
    assert text in str(cr.explain(f, jnp.ones(2)))


def test_promotion_inside_the_loss_is_found(x64, standard_promotion):
    targets = jnp.zeros(2, jnp.float64)
    report = cr.explain(lambda y: ((y - targets) ** 2).mean(), jnp.ones(2, jnp.float32))
    assert kinds(report) == ["precision"]
    assert "test_explain.py" in report.findings[0].message


def test_sums_that_jax_widens_for_half_precision_are_no_finding(standard_promotion):
    x = jnp.ones(2, jnp.bfloat16)
    assert not cr.explain(lambda x: jnp.linalg.norm(x) + x.mean(), x).findings
    (finding,) = cr.explain(lambda x: x.sum() * jnp.ones(()), x).findings
    assert "from bfloat16 to float32" in finding.message


def test_a_layers_fault_is_blamed_on_the_callers_line_and_the_layers_place():
    dead = Dense(-jnp.ones((2, 1)), activation=jax.nn.relu)
    model = Chain(freeze(Dense(jnp.ones((2, 2)), jnp.ones(2))), head=dead)
    (finding,) = cr.explain(lambda m: m(jnp.ones(2)), model).findings[:1]
    assert re.search(r"relu at head, \S*test_explain\.py", finding.message)
    (finding,) = cr.explain(lambda m: m(jnp.ones(2)), model[:1]).findings
    assert "cut on purpose" in finding.message


def test_rules_show_by_name_in_jaxprs():
    assert "double" in str(jax.make_jaxpr(double)(1.0))
    program = jax.jit(jax.grad(double)).lower(1.0).as_text(debug_info=True)
    assert "double_pullback" in program


def test_a_backward_pass_that_raises_is_located():
    @jax.custom_vjp
    def misshapen(x):
        return x

    misshapen.defvjp(lambda x: (x, None), lambda _, dy: (dy[None],))
    with pytest.raises(ValueError, match="backward pass of misshapen at"):
        cr.explain(misshapen, jnp.ones(2))


def test_a_stock_rule_in_a_scan_is_listed_for_each_turn():
    @jax.custom_vjp
    def stock(x):
        return -x

    stock.defvjp(lambda x: (-x, None), lambda _, dy: (-dy,))
    report = cr.explain(
        lambda xs: jax.lax.map(lambda x: double(stock(x)), xs), jnp.ones(2)
    )
    assert [step.rule for step in report.steps] == ["double", "stock"] * 2


def test_what_the_function_prints_is_printed_once(capsys):
    def f(x):
        jax.debug.print("forward")
        return jnp.sqrt(cr.show_gradient(x, "x")) * 0

    assert kinds(cr.explain(f, 0.0)) == ["nonfinite"]
    assert capsys.readouterr().out == "forward\nx: float32[], norm nan: nan\n"


def test_a_donated_argument_survives():
    x = jnp.ones(2)
    cr.explain(jax.jit(lambda x: 2 * x, donate_argnums=0), x)
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_explain_refuses_to_run_under_a_transform(transform):
    with pytest.raises(TypeError, match="Call it outside"):
        transform(lambda x: cr.explain(jnp.sin, x))(jnp.ones(2))
