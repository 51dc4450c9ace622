"""The audit finds each kind of rule under each transform, and changes nothing."""

import dataclasses
import functools
import gc
import inspect
import threading
import tracemalloc
import types

import equinox as eqx
import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.export import export
from jax.sharding import PartitionSpec as P

import chainrax as cr
from chainrax._audit.recording import sampling

pytestmark = pytest.mark.usefixtures("standard_promotion")
slow = pytest.mark.slow
X = np.array([0.5, -1.5, 2.0], np.float32)


def square_rule(slope):
    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (square(x), x), lambda x, dy: (dy * slope(x),))
    return square


wrong = square_rule(lambda x: 2.02 * x)


def verdicts(result):
    return {report.name: report.status for report in result.reports}


def every_kind(factor):
    @cr.custom_rule
    def ours(x):
        return x**2

    ours.def_rrule(lambda x: (ours(x), lambda dy: factor * x * dy))

    @cr.scalar_rule(lambda y, x: factor * x)
    def scalar(x):
        return x**2

    @functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
    def forward(x, power):
        return x**power

    forward.defjvp(lambda power, x, dx: (x[0] ** power, factor * x[0] * dx[0]))

    @jax.custom_gradient
    def gradient(x):
        return x**2, lambda dy: factor * x * dy

    @eqx.filter_custom_jvp
    def filtered_jvp(x, text, *, shift):
        return x**2 + shift

    filtered_jvp.def_jvp(
        lambda x, dx, shift: (x[0] ** 2 + shift, factor * x[0] * dx[0])
    )

    @eqx.filter_custom_vjp
    def filtered_vjp(x, shift):
        return x**2 + shift

    filtered_vjp.def_fwd(lambda _, x, shift: (x**2 + shift, None))
    filtered_vjp.def_bwd(lambda res, dy, _, x, shift: factor * x * dy)

    def loss(x):
        x = ours(x) + scalar(x) + forward(power=2.0, x=x) + gradient(x)
        return (filtered_jvp(x, "a", shift=1.0) + filtered_vjp(x, jnp.ones(3))).sum()

    return loss


@pytest.mark.parametrize(
    ("factor", "status"), [(2.02, "fail"), pytest.param(2, "pass", marks=slow)]
)
def test_every_kind_of_rule_is_found_once_with_its_line(factor, status):
    result = cr.audit(jax.jit(jax.grad(every_kind(factor))), X)
    names = ["ours", "scalar", "forward", "gradient", "filtered_jvp", "filtered_vjp"]
    assert [(r.name, r.status) for r in result.reports] == [(x, status) for x in names]
    assert (result.status, result.ok) == (status, status == "pass")
    lines = inspect.getsource(inspect.getmodule(every_kind)).splitlines()
    for report in result.reports:
        file, line = report.location.rsplit(":", 1)
        assert file == __file__
        assert f"def {report.name}(" in lines[int(line)]


def on_a_mesh(f):
    mesh = jax.make_mesh((3,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=P("i"))


def summed(f):
    return lambda x: f(x).sum()


def in_a_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(wrong(x)))
    thread.start()
    thread.join()
    return results


def scanned(x):
    return jax.lax.scan(lambda carry, x: (carry + wrong(x), None), 0.0, x)[0]


PROGRAMS = {
    "eager": wrong,
    "grad": jax.grad(summed(wrong)),
    "all at once": lambda x: jax.jit(jax.vmap(jax.grad(scanned)))(jnp.stack([x, -x])),
    "checkpoint": jax.jit(jax.grad(jax.checkpoint(summed(wrong)))),
    "cond": lambda x: jax.lax.cond(x[0] > 0, wrong, jnp.sin, x),
    "while": lambda x: jax.lax.while_loop(lambda x: x[2] < 9, wrong, x),
    "hessian": jax.jacrev(jax.grad(summed(wrong))),
    "thread": in_a_thread,
    "shard_map": jax.jit(jax.grad(summed(on_a_mesh(wrong)))),
    "eager shard_map": on_a_mesh(wrong),
    "pmap": jax.pmap(wrong),
    "donated": lambda x: jax.jit(wrong, donate_argnums=0)(jnp.array(x)),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[slow] * (n > 2)) for n, x in enumerate(PROGRAMS)],
)
def test_under_transforms_and_after_compilation(name):
    expected = PROGRAMS[name](X)
    result = cr.audit(PROGRAMS[name], X)
    assert verdicts(result) == {"square": "fail"}
    np.testing.assert_array_equal(result.value, expected)


@pytest.mark.parametrize(
    ("turns", "is_wrong"),
    [
        (100, lambda x: abs(x - 1.575) < 0.004),
        pytest.param(20_000, lambda x: x > 1.99999, marks=slow),
    ],
)
@pytest.mark.parametrize("loop", [jax.lax.map, lambda f, x: jax.vmap(f)(x)])
def test_one_wrong_turn_among_many(turns, is_wrong, loop):
    rule = square_rule(lambda x: jnp.where(is_wrong(x), 3 * x, 2 * x))
    points = np.linspace(1, 2, turns, dtype=np.float32)
    (report,) = cr.audit(loop, rule, np.roll(points, 7)).reports
    assert (report.status, report.calls) == ("fail", turns)
    assert is_wrong(report.args[0])


def by_axis():
    total = jax.custom_vjp(lambda x, axis: jnp.cumsum(x, axis), nondiff_argnums=(1,))
    total.defvjp(
        lambda x, axis: (total(x, axis), None),
        lambda axis, _, dy: (jax.lax.cumsum(dy, 1, reverse=True),),
    )
    return total, -1, -2


def by_function(right, wrong):
    times = jax.custom_jvp(lambda factor, x: factor() * x, nondiff_argnums=(0,))
    times.defjvp(lambda factor, x, dx: (factor() * x[0], dx[0]))
    return lambda x, factor: times(factor, x), right, wrong


@dataclasses.dataclass
class Gain:
    value: float

    def __call__(self):
        return self.value


SETTINGS = {
    "equal hashes": by_axis,
    "one factory": lambda: by_function(*((lambda k=k: k) for k in (1, 2))),
    "closures": lambda: by_function(*map(lambda k: lambda: k, (1.0, 1.01))),
    "no hash": lambda: by_function(Gain(1.0), Gain(1.01)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[slow] * (n > 0)) for n, x in enumerate(SETTINGS)]
)
def test_calls_that_differ_only_in_a_setting_are_each_checked(name):
    rule, right, other = SETTINGS[name]()
    result = cr.audit(
        lambda x: [rule(x, k) for k in (right, other, right)], np.outer(X, X)
    )
    assert result.status == "fail"


@slow
def test_a_setting_is_checked_as_it_was_at_the_call():
    rule, gain, _ = by_function(Gain(2.0), None)

    def program(x):
        rule(x, gain)
        gain.value = 1.0

    assert cr.audit(program, X).status == "fail"


def test_settings_that_found_no_room_are_no_pass(monkeypatch):
    monkeypatch.setattr(sampling, "_KINDS", 1)
    rule, _, _ = by_function(None, None)
    (report,) = cr.audit(
        lambda x: [rule(x, lambda: 1), rule(x, lambda: 1.0)], X
    ).reports
    assert report.status == "unchecked"
    assert "different settings" in report.reason


def test_rules_from_one_factory_are_told_apart():
    def scaled(factor):
        rule = jax.custom_jvp(lambda x: 2 * x)
        rule.defjvps(lambda dx, y, x: factor * dx)
        return rule

    result = cr.audit(lambda x: [scaled(k)(x) for k in (2, 2, 3, 2)], X)
    assert result.status == "fail"


@slow
def test_memory_is_bounded():
    def train(x):
        step = jax.jit(lambda x: jax.nn.relu(x) + 1)
        tracemalloc.start()
        for _ in range(500):
            x = step(x)
        jax.effects_barrier()
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return held

    result = cr.audit(train, jnp.ones(30_000))
    assert result.ok
    assert result.value < 20 * 30_000 * 4


def test_nothing_is_left_behind_even_after_an_error():
    classes = jax.custom_jvp, jax.custom_vjp, cr.CustomRule, eqx.filter_custom_vjp
    before, compiled = [kind.__call__ for kind in classes], jax.jit(wrong)
    with pytest.raises(ZeroDivisionError):
        cr.audit(lambda x: (compiled(x), 1 / 0), X)
    assert [kind.__call__ for kind in classes] == before
    assert "callback" not in compiled.lower(X).as_text()


def relu_rule(slope):
    rule = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
    rule.defjvps(lambda dx, y, x: jnp.where(x > 0, slope * dx, 0))
    return rule


@pytest.mark.parametrize(("slope", "status"), [(1, "pass"), (2, "fail")])
def test_a_kink_is_retried_nearby(slope, status):
    (report,) = cr.audit(relu_rule(slope), jnp.zeros(8)).reports
    assert report.status == status
    assert "nearby" in report.notes[-1]


def test_ignoring():
    def loss(x):
        x = cr.hook(lambda dx: -dx, optax.scale_gradient(x, 0.5))
        return cr.show_gradient(wrong(x)).sum()

    for ignore in (wrong, "square", ["wrong"], "squ*", __name__):
        result = cr.audit(loss, X, ignore=ignore)
        assert (result.ok, result.reports) == (True, ())
    assert "hook" in result.notes[0]
    assert "never called: sqare" in str(cr.audit(loss, X, ignore=["sqare", wrong]))
    with pytest.raises(TypeError, match="ignore takes rules and their names"):
        cr.audit(loss, X, ignore=loss)


def test_no_rule_is_no_pass_and_a_branch_not_taken_is_named():
    result = cr.audit(jnp.sin, X)
    assert (result.status, bool(result)) == ("inconclusive", False)
    result = cr.audit(lambda x: jax.lax.cond(x[0] < 0, wrong, jnp.sin, x), X)
    assert (result.status, result.reports) == ("inconclusive", ())
    assert result.notes[0].endswith("outside a derivative: square.")


def test_bad_input():
    with pytest.raises(ValueError, match="audit: seed must be"):
        cr.audit(wrong, X, seed=-1)
    with pytest.raises(TypeError, match="is itself being traced"):
        jax.jit(lambda x: cr.audit(wrong, x))(X)


@pytest.mark.parametrize(
    ("factor", "status"), [(1, "pass"), pytest.param(2, "fail", marks=slow)]
)
def test_a_rule_that_closes_over_a_tracer(factor, status):
    @jax.jit
    def loss(x, scale):
        rule = jax.custom_vjp(lambda x: scale["a"] * x)
        rule.defvjp(
            lambda x: (rule(x), None), lambda _, dy: (factor * scale["a"] * dy,)
        )
        return rule(x).sum()

    result = cr.audit(lambda: [loss(X, {"a": a}) for a in (2.0, 3.0)])
    assert result.status == status


def test_what_cannot_be_replayed_is_unchecked_with_the_reason():
    @jax.custom_vjp
    def shared(x):
        return x

    shared.defvjp(lambda x: (x, None), lambda _, dy: (jax.lax.psum(dy, "i"),))
    box = types.SimpleNamespace()

    @jax.custom_jvp
    def boxed(x):
        return box.scale * x

    boxed.defjvps(lambda dx, y, x: box.scale * dx)

    def program(x):
        box.scale = x[0]
        return boxed(jax.vmap(shared, axis_name="i")(x))

    result = cr.audit(jax.jit(program), X)
    assert verdicts(result) == {"shared": "unchecked", "boxed": "unchecked"}
    assert (result.status, result.ok) == ("inconclusive", False)
    assert "axis name" in result.reports[0].reason
    assert "traced value that is no argument" in result.reports[1].reason


@slow
def test_exporting_and_pallas_go_on_working():
    from jax.experimental import pallas

    def kernel(x_ref, y_ref):
        y_ref[...] = jax.nn.relu(x_ref[...])

    def program(x):
        jax.export.export(jax.jit(wrong))(x)
        return pallas.pallas_call(
            kernel, jax.ShapeDtypeStruct((3,), x.dtype), interpret=True
        )(x)

    first, second = cr.audit(program, X).reports
    assert "jax.export" in first.reason
    assert "Pallas" in second.reason


@slow
def test_code_that_cannot_call_back_shares_no_trace_with_code_that_does():
    compiled = jax.jit(wrong)

    def program(x):
        compiled(x), jnp.logaddexp(x[0], x[1])
        exported = export(compiled)(x)  # imported before the audit began
        assert exported.serialize()
        assert "callback" not in exported.mlir_module()
        return (
            exported.call(x),
            jax.lax.reduce(x, -jnp.inf, jnp.logaddexp, (0,)),
            jax.lax.reduce_window(x, -jnp.inf, jnp.logaddexp, (2,), (1,), "VALID"),
            x.at[1].apply(jax.nn.relu),
        )

    reduce = jax.lax.reduce
    result = cr.audit(program, jnp.asarray(X))
    jax.tree.map(np.testing.assert_array_equal, result.value, program(jnp.asarray(X)))
    expected = {"square": "fail", "logaddexp": "pass", "relu": "unchecked"}
    assert verdicts(result) == expected
    assert jax.lax.reduce is reduce


@slow
@pytest.mark.parametrize(
    ("slope", "start", "statuses"),
    [
        (2.0, jnp.zeros_like, ["pass", "pass"]),
        (2.02, jnp.zeros_like, ["inconclusive", "fail"]),
        # The loop gives a gradient to entries that it has overwritten.
        (2.0, jnp.copy, ["fail", "pass"]),
    ],
)
def test_equinoxs_checkpointed_loop_with_a_buffer(slope, start, statuses):
    rule = square_rule(lambda x: slope * x)

    def step(state):
        turn, x, saved = state
        return turn + 1, rule(x), saved.at[turn].set(x)

    def loss(x):
        return eqx.internal.while_loop(
            lambda state: state[0] < 2,
            step,
            (0, x, start(jnp.stack([x, x]))),
            max_steps=3,
            buffers=lambda state: state[2],
            kind="checkpointed",
        )[2].sum()

    found = verdicts(cr.audit(jax.jit(jax.grad(loss)), X))
    assert [found["_checkpointed_while_loop"], found["square"]] == statuses


def test_a_plainly_wrong_rule_does_not_make_the_function_run_again():
    product, runs = jax.custom_jvp(jnp.multiply), []
    product.defjvps(lambda dx, z, x, y: dx * y, lambda dy, z, x, y: -dy * x)
    result = cr.audit(lambda x: runs.append(product(x, x + 1)), X)
    assert (result.status, len(runs)) == ("fail", 1)


def masked(tangent_of_mask):
    rule = jax.custom_vjp(lambda x, mask: x * mask)
    rule.defvjp(
        lambda x, mask: (x * mask, (x, mask)),
        lambda saved, dy: (dy * saved[1], tangent_of_mask(saved[0] * dy)),
    )
    return lambda x, mask=2 * X: rule(x, mask).sum()


@pytest.mark.parametrize(
    ("program", "status"),
    [
        (jax.grad(masked(lambda _: None)), "pass"),
        pytest.param(masked(lambda _: None), "pass", marks=slow),
        pytest.param(lambda x: masked(lambda _: None)(x, x), "fail", marks=slow),
        pytest.param(jax.grad(masked(lambda d: -d)), "pass", marks=slow),
        pytest.param(masked(lambda d: -d), "fail", marks=slow),
    ],
)
def test_only_what_is_differentiated_needs_a_derivative(program, status):
    result = cr.audit(program, X)
    assert result.status == status
    assert "fixed=" not in str(result)


def with_statistic(kind):
    def function(x):
        return x**2, jnp.sum(x**3)

    if kind == "vjp":
        rule = jax.custom_vjp(function)
        rule.defvjp(lambda x: (function(x), x), lambda x, dy: (2 * x * dy[0],))
    else:
        rule = eqx.filter_custom_jvp(function)
        rule.def_jvp(lambda x, dx: (function(*x), (2 * x[0] * dx[0], None)))
    return rule


@slow
@pytest.mark.parametrize("transform", [jax.grad, lambda f: jax.grad(jax.jit(f))])
@pytest.mark.parametrize(
    ("kind", "if_unused", "if_used"),
    [("vjp", "pass", "fail"), ("jvp", "pass", "inconclusive")],
)
def test_an_output_without_a_derivative(transform, kind, if_unused, if_used):
    rule = with_statistic(kind)
    unused, used = lambda x: rule(x)[0].sum(), lambda x: sum(rule(x)).sum()
    for loss, status in ((unused, if_unused), (used, if_used)):
        result = cr.audit(transform(loss), X)
        assert result.status == status
        np.testing.assert_array_equal(result.value, 2 * X)


@slow
@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.1, "fail")])
def test_a_rule_that_gets_one_array_twice_may_answer_for_it_once(factor, status):
    product = jax.custom_jvp(lambda x, same: x * same)
    product.defjvps(lambda dx, y, x, same: factor * 2 * x * dx, None)
    assert cr.audit(jax.grad(lambda x: product(x, x)), 2.0).status == status


@slow
def test_a_rule_inside_a_derivative_counts_once_it_is_differentiated():
    cube = jax.custom_jvp(lambda x: x**3)
    cube.defjvps(lambda dx, y, x: 3 * wrong(x) * dx)
    assert cr.audit(jax.jit(jax.grad(cube)), 2.0).ok
    assert verdicts(cr.audit(jax.grad(jax.grad(cube)), 2.0))["square"] == "fail"


@slow
def test_keys_half_precision_and_doubles_are_replayed_as_they_were():
    @jax.custom_vjp
    def noisy(x, key):
        return x * jax.random.normal(key, x.shape).astype(x.dtype)

    noisy.defvjp(
        lambda x, key: (noisy(x, key), key), lambda k, dy: (noisy(dy, k), None)
    )
    for dtype in (jnp.bfloat16, jnp.float64):

        def program(dtype=dtype):
            with jax.enable_x64(dtype == jnp.float64):
                keys = jax.random.split(jax.random.key(0), 3)
                return jax.jit(jax.vmap(noisy))(jnp.array(X, dtype) / 3, keys)

        (report,) = cr.audit(program).reports
        assert (report.status, report.args[0].dtype) == ("pass", dtype)


@slow
def test_a_rule_for_forward_mode_only_is_not_blamed_for_reverse_mode():
    def double(x):
        step = lambda state: (state[0] + 1, 2 * state[1])  # noqa: E731
        return jax.lax.while_loop(lambda state: state[0] < 1, step, (0, x))[1]

    rule = jax.custom_jvp(double)
    rule.defjvps(lambda dx, y, x: double(dx))
    (report,) = cr.audit(jax.jacfwd(rule), X).reports
    assert (report.status, report.mode) == ("pass", "frule")


@slow
def test_a_nan_at_a_pole_is_no_fault_but_one_at_a_finite_value_is():
    singular = jnp.diag(jnp.array([1.0, 2.0, 0.0, 3.0]))
    assert cr.audit(jnp.linalg.slogdet, singular).ok
    assert cr.audit(square_rule(lambda x: 2 * x**2 / x), 0.0).status == "fail"


@slow
def test_jaxs_own_rules_pass():
    matrix = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)

    def loss(a):
        x = jax.nn.softplus(jax.nn.relu(a)) + jax.scipy.special.xlogy(a**2, 2.0)
        return jnp.linalg.slogdet(x)[1] + jnp.linalg.det(a)

    result = cr.audit(jax.jit(jax.grad(loss)), matrix)
    assert result.ok, result
    assert {"relu", "xlogy", "_det"} <= set(verdicts(result))
