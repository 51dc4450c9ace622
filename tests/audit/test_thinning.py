"""A long run is recorded in only some of its steps, and computes the same."""

import contextlib

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from chainrax._audit.recording.thinning import thinning

STEPS = 200
LARGE = (4, 4)


@pytest.fixture(autouse=True)
def _everything_is_smaller(monkeypatch):
    monkeypatch.setattr("chainrax._audit.recording.thinning._LEAST_BYTES", 64)


@jax.custom_jvp
def square(x):
    return x * x


square.defjvps(lambda dx, y, x: jnp.where(x < 150, 2, 3) * x * dx)


def nested(x):
    def turn(carry, _):
        return jax.lax.cond(carry[0, 0] > 5, jax.checkpoint(square), jnp.sin, carry), 0

    looped = jax.lax.scan(turn, x, length=1)[0]
    solved = jax.lax.custom_linear_solve(lambda v: v, looped, lambda _, v: v)
    return solved + jax.lax.while_loop(lambda v: v[0, 0] < 0, square, x)


def audited(program):
    with thinning():
        return cr.audit(program)


def calls(result):
    return {report.name: report.calls for report in result.reports}


@pytest.mark.parametrize("jit", ["jax", "equinox"])
def test_few_steps_are_recorded_and_a_late_fault_is_still_found(jit):
    def program():
        step = {"jax": jax.jit, "equinox": eqx.filter_jit}[jit](nested)
        return [step(jnp.full(LARGE, n + 0.5))[0, 0] for n in range(STEPS)]

    result = audited(program)
    np.testing.assert_array_equal(result.value, program())
    assert 32 < calls(result)["square"] < 60
    assert result.status == "fail"


def test_each_trace_is_made_once_and_has_its_own_early_calls():
    traces = []

    def program():
        @jax.jit(static_argnames="mode", donate_argnames="x")
        def step(mode, x, *, shift):
            traces.append(mode)
            f = jax.nn.relu if mode == "train" else jax.nn.relu6
            return {"y": f(x) + shift["by"] + len(traces)}

        x = jnp.zeros(LARGE)
        for _ in range(STEPS):
            old, x = x, step("train", x, shift={"by": 1.0})["y"]
            assert old.is_deleted()
        return step("test", x, shift={"by": 0.0})["y"]

    result = audited(program)
    assert traces == ["train", "test"]
    np.testing.assert_array_equal(result.value, 6 + 2)
    assert calls(result)["relu"] < 60
    assert calls(result)["relu6"] == 1


@pytest.mark.parametrize("why", ["small", "own effect", "transformed", "debug_nans"])
def test_other_programs_are_recorded_in_every_step(why):
    seen = []

    def body(x):
        if why == "own effect":
            jax.debug.callback(seen.append, x[0, 0])
        return jax.nn.relu(x).sum()

    def program():
        step, x = jax.jit(body), jnp.ones((2, 2) if why == "small" else LARGE)
        step = jax.grad(step) if why == "transformed" else step
        with jax.debug_nans(True) if why == "debug_nans" else contextlib.nullcontext():
            return [step(x) for _ in range(50)][-1]

    assert calls(audited(program)) == {"relu": 50}
    assert len(seen) == 50 * (why == "own effect")


def test_a_nan_gradient_is_seen_in_a_step_that_is_not_recorded():
    def program():
        step = jax.jit(jax.grad(lambda x: jnp.sqrt(x**2).sum()))
        return [step(jnp.full(LARGE, n - 90.0))[0, 0] for n in range(100)]

    result = audited(program)
    assert np.isnan(result.value).sum() == 1
    (report,) = result.reports
    assert (report.status, report.findings[0].kind) == ("fail", "nan")
    assert report.calls < 60


def test_a_training_step_with_donated_weights_and_a_late_fault():
    def program():
        @jax.jit(donate_argnums=0)
        def step(w, x):
            slopes = jax.vmap(jax.grad(lambda w, x: square(w + x).sum()), (None, 0))
            return w - 1e-6 * slopes(w, x).sum(0)

        w = jnp.zeros(LARGE)
        for n in range(STEPS):
            w = step(w, jnp.full((2, *LARGE), n + 0.5))
        return w

    result = audited(program)
    np.testing.assert_array_equal(result.value, program())
    assert 2 * 32 < calls(result)["square"] < 2 * 60
    assert [x.status for x in (*result.reports, *result.gradients)] == ["fail", "fail"]


def test_the_function_passes_for_a_jitted_one():
    original = jax.jit
    with thinning():
        sine = jax.jit(jnp.sin)

        class Model:
            @jax.jit(static_argnums=0)
            def double(self, x):
                """Twice."""
                return 2 * x

    assert jax.jit is original
    assert (Model().double(2), Model.double.__doc__) == (4, "Twice.")
    assert isinstance(sine, type(jax.jit(jnp.sin)))
    assert sine.lower(0.0).compile()(0.0) == 0
    assert jax.export.export(sine)(0.0).fun_name == "sin"
    assert cloudpickle.loads(cloudpickle.dumps(sine))(0.0) == 0
