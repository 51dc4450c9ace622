"""A function with a rule updates NNX state as the same function without one does."""

import chex
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import chainrax as cr

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = jnp.arange(24.0).reshape(8, 3) / 10


class Model(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        self.memory = nnx.Variable(jnp.zeros(3))

    def __call__(self, x):
        y = self.drop(self.norm(x)) + self.memory[...]
        self.memory[...] = y.mean(0)
        return y


def apply(model, x):
    return model(x)


def with_rule(kind):
    f = cr.custom_rule(apply)
    if kind == "frule":
        f.def_frule(lambda p, t: cr.frule_via_ad(apply, p, t))
    elif kind == "rrule":
        f.def_rrule(lambda model, x: cr.rrule_via_ad(apply, model, x))
    else:
        f.def_rrule(
            lambda model, x: (
                f(model, x),
                lambda dy: cr.rrule_via_ad(apply, model, x)[1](dy),
            )
        )
    return f


def outcome(step):
    model = Model()
    results = [step(model, X) for _ in range(2)]
    state = jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))
    return jax.tree.leaves(results), state


def training(f):
    return nnx.jit(nnx.grad(lambda model, x: jnp.sin(f(model, f(model, x))).sum()))


@pytest.fixture(scope="module")
def trained():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return outcome(training(apply))


@pytest.mark.parametrize("kind", ["rrule", "frule", "recomputing"])
def test_training(kind, trained):
    chex.assert_trees_all_close(outcome(training(with_rule(kind))), trained, atol=1e-4)


def test_eager_calls_and_the_library_s_own_transforms():
    def drop(model, x):
        return model(x).sum()

    f = cr.custom_rule(drop)
    f.def_rrule(lambda model, x: cr.rrule_via_ad(drop, model, x))
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    steps = [
        lambda: f(model, X),
        lambda: f(model, jax.device_get(X)),
        lambda: cr.rrule(f, model, X),
        lambda: cr.rrule(drop, model, X),
        lambda: cr.frule(drop, (model, X), (None, X)),
        lambda: cr.gradient(f, model, X, argnums=1),
    ]
    for count, step in enumerate(steps, start=1):
        step()
        assert model.rngs.count[...] == count


def count_up(counter, x):
    counter[...] += 1
    return x


def sow(model, x):
    model.sow(nnx.Intermediate, "seen", x)
    return x


def store(model, x):
    model.last = x
    return x


class Store(nnx.Module):
    def __init__(self):
        self.last = jnp.zeros(())


def branch(counter, x):
    return count_up(counter, x) if x > 0 else x


@pytest.mark.parametrize(
    ("primal", "value", "make", "message"),
    [
        (lambda c, x: x, count_up, lambda: nnx.Variable(jnp.int32(0)), "rule alone"),
        (branch, branch, lambda: nnx.Variable(jnp.int32(0)), "cannot trace"),
        (sow, sow, nnx.Module, "new variable"),
        (store, store, Store, "not in an nnx.Variable"),
    ],
)
def test_an_update_that_would_be_lost_is_refused(primal, value, make, message):
    f = cr.custom_rule(primal)
    f.def_rrule(lambda state, x: (value(state, x), lambda dy: (None, dy)))
    with pytest.raises(cr.RuleError, match=rf"the state at args\[0\].*{message}"):
        jax.grad(lambda x: f(make(), x))(1.0)


def test_a_shared_variable_is_refused():
    f = cr.custom_rule(lambda a, b, x: count_up(a, count_up(b, x)))
    f.def_rrule(lambda a, b, x: (x, lambda dy: (None, None, dy)))
    with pytest.raises(cr.RuleError, match="shared with another place"):
        jax.jit(lambda x: f(*[nnx.Variable(jnp.int32(0))] * 2, x))(1.0)
