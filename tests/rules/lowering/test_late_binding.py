"""What a rule or a hook captures counts as it was at the call, whenever JAX runs it."""

import functools
import types

import jax
import jax.numpy as jnp
import pytest

import chainrax as cr


def plain(f):
    return f


def in_scan(f):
    def scanned(x, *rest):
        steps = [each[None] for each in rest]
        return jax.lax.scan(lambda c, step: (f(c, *step), None), x, steps, length=1)[0]

    return scanned


GRADIENTS = {
    "eager": jax.grad,
    "jit outside": lambda f: jax.jit(jax.grad(f)),
    "jit inside": lambda f: jax.grad(jax.jit(f)),
    "checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
    "scan": lambda f: jax.jit(jax.grad(in_scan(f))),
}
every_gradient = pytest.mark.parametrize("grad", GRADIENTS.values(), ids=GRADIENTS)
TWO = jnp.float32(2)


def higher_order(kind):
    apply = cr.custom_rule(lambda f, x: f(x), forward=kind == "derived")
    if kind == "frule":
        apply.def_frule(lambda p, t: cr.frule_via_ad(apply.primal, p, t))
    else:
        apply.def_rrule(lambda f, x: cr.rrule_via_ad(apply.primal, f, x))
    return apply


@every_gradient
def test_hooks_made_in_a_loop(grad):
    def net(x):
        for scale in (2.0, 3.0, 5.0):
            x = cr.hook(lambda dx: scale * dx, x)  # noqa: B023
        return x

    assert grad(net)(1.0) == 30


def test_a_traced_hook_reads_an_object_when_it_is_called():
    def net(x):
        settings = types.SimpleNamespace()
        for settings.scale in (2.0, 3.0):
            x = cr.hook(lambda dx: settings.scale * dx, x)
        return x

    assert jax.grad(jax.jit(net))(1.0) == 6


@every_gradient
def test_a_hook_captures_data_and_differentiated_values(grad):
    def f(x, limit):
        box = types.SimpleNamespace(y=3 * x)
        return cr.hook(lambda dx: cr.Thunk(lambda: dx * limit * box.y), x)

    assert grad(f)(5.0, TWO) == 30


def test_a_second_derivative_sees_what_a_hook_captured():
    def f(x):
        return cr.hook(lambda dx: dx * x**2, x)

    assert jax.grad(jax.grad(f))(3.0) == jax.hessian(jax.jit(f))(3.0) == 6


@pytest.mark.parametrize("wrap", [plain, jax.jit])
def test_a_hook_on_a_shared_weight_runs_for_each_example(wrap):
    def f(w, limit):
        return 5 * cr.hook(lambda dw: jnp.minimum(dw, limit), w)

    limits = jnp.array([1.0, 2.0, 9.0])
    assert jax.grad(lambda w: jax.vmap(wrap(f), (None, 0))(w, limits).sum())(1.0) == 8


def test_a_hook_on_a_shared_weight_runs_for_each_device():
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("i")), out_specs=jax.P())
    def f(w, limit):
        hooked = cr.hook(lambda dw: jnp.minimum(dw, limit[0]), w)
        return jax.lax.psum(5 * hooked, "i")

    assert jax.jit(jax.grad(f))(1.0, jnp.array([1.0, 2.0, 9.0, 9.0])) == 13


def test_an_eager_hook_gets_concrete_cotangents_once():
    seen = []
    jax.grad(lambda x: 3 * cr.hook(lambda dx: seen.append(float(dx)), x))(1.0)
    jax.grad(lambda x: 4 * cr.hook(seen.append, x))(1.0)
    assert seen == [3, 4]


def test_a_hook_that_cannot_be_traced_fails_only_in_a_backward_pass():
    f = jax.jit(lambda x: cr.hook(lambda dx: dx if dx > 0 else -dx, x))
    assert f(1.0) == jax.jacfwd(f)(1.0) == 1
    with pytest.raises(jax.errors.TracerBoolConversionError, match="is traced here"):
        jax.grad(f)(1.0)


@every_gradient
@pytest.mark.parametrize("kind", ["rrule", "frule"])
def test_function_arguments_made_in_a_loop(grad, kind):
    apply = higher_order(kind)

    def net(x):
        for scale in (2.0, 3.0, 5.0):
            x = apply(functools.partial(lambda z: scale * z), x)  # noqa: B023
        return x

    assert grad(net)(1.0) == 30


@every_gradient
def test_rules_made_in_a_loop(grad):
    def net(x):
        for scale in (2.0, 3.0, 5.0):
            f = cr.custom_rule(lambda x: scale * x)  # noqa: B023
            f.def_rrule(lambda x: (f.primal(x), lambda dy: scale * dy))  # noqa: B023
            x = f(x)
        return x**2

    assert grad(net)(1.0) == 2 * 30**2


def test_a_rule_s_own_counter_stays_shared():
    count, f = 0, cr.custom_rule(lambda x: x)

    @f.def_rrule
    def rrule(x):
        nonlocal count
        count += 1
        return x, lambda dy: dy

    jax.grad(jax.jit(lambda x: f(f(x))))(1.0)
    assert count == 2


@every_gradient
@pytest.mark.parametrize("kind", ["rrule", "derived", "frule"])
def test_a_function_argument_may_capture_data_but_no_differentiated_value(grad, kind):
    apply = higher_order(kind)
    assert grad(lambda x, data: apply(lambda z: z**2 * data, x))(3.0, TWO) == 12
    with pytest.raises(cr.RuleError, match=r"cr\.closure"):
        grad(lambda x: apply(lambda z: z * x, x))(3.0)


@every_gradient
def test_a_function_argument_that_only_the_pullback_calls(grad):
    f = cr.custom_rule(lambda change, x: x)
    f.def_rrule(lambda change, x: (x, lambda dy: (None, change(dy))))
    assert grad(lambda x, data: f(lambda dy: dy * data, x))(3.0, TWO) == 2


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, in_scan])
def test_a_tracer_that_only_the_pullback_reaches_is_an_error_with_a_cure(wrap):
    f = cr.custom_rule(lambda box, x: x)
    f.def_rrule(lambda box, x: (x, lambda dy: (None, dy * box.data)))
    loss = wrap(lambda x, data: f(types.SimpleNamespace(data=data), x))
    with pytest.raises(cr.RuleError, match=r"cr\.closure"):
        jax.jit(jax.grad(loss))(3.0, TWO)


@every_gradient
def test_thunks_made_in_a_loop(grad):
    f = cr.custom_rule(lambda a, b: 2 * a + 3 * b)

    def pullback(dy):
        return tuple(cr.Thunk(lambda: slope * dy) for slope in (2, 3))  # noqa: B023

    f.def_rrule(lambda a, b: (f(a, b), pullback))
    assert grad(lambda x: f(x, x))(1.0) == 5


SCALE = 1.0
CONFIG = types.SimpleNamespace(optimizer=types.SimpleNamespace(scale=1.0))


class Settings:
    pass


def times_global(dy):
    return SCALE * dy


@every_gradient
@pytest.mark.parametrize("kind", ["global", "nested", "object", "dict", "argument"])
def test_a_setting_counts_as_it_was_at_the_call(grad, kind, monkeypatch):
    captured, given, table = Settings(), Settings(), {}
    rrule, holder, name = {
        "global": (
            lambda s, x: (x, lambda dy: (None, times_global(dy))),
            globals(),
            "SCALE",
        ),
        "nested": (
            lambda s, x: (x, lambda dy: (None, CONFIG.optimizer.scale * dy)),
            vars(CONFIG.optimizer),
            "scale",
        ),
        "object": (
            lambda s, x: (x, lambda dy: (None, captured.scale * dy)),
            vars(captured),
            "scale",
        ),
        "dict": (
            lambda s, x: (x, lambda dy: (None, table["scale"] * dy)),
            table,
            "scale",
        ),
        "argument": (
            lambda s, x: (x, lambda dy: (None, s.scale * dy)),
            vars(given),
            "scale",
        ),
    }[kind]
    f = cr.custom_rule(lambda s, x: x)
    f.def_rrule(rrule)

    def net(x):
        for scale in (2.0, 3.0, 5.0):
            monkeypatch.setitem(holder, name, scale)
            x = f(given, x)
        return x

    assert grad(net)(1.0) == 30
    assert holder[name] == 5


@every_gradient
def test_what_a_rule_assigns_itself_is_shared(grad):
    log, counts = types.SimpleNamespace(runs=0), {"runs": 0}

    def pullback(dy):
        log.runs += 1
        counts["runs"] += 1
        return dy

    f = cr.custom_rule(lambda x: x)
    f.def_rrule(lambda x: (x, pullback))
    assert grad(lambda x: f(f(f(x))))(1.0) == 1
    assert log.runs == counts["runs"] >= 3
