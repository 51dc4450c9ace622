"""An L2 penalty with hand-written pullbacks for a Dense and a Chain, and its check."""

import jax
import jax.numpy as jnp

import chainrax as cr
from chainrax.layers import Chain, Dense


@cr.custom_rule
def penalty(model):
    if isinstance(model, Chain):
        return sum(penalty(layer) for layer in model)
    return jnp.sum(model.weight**2)


@penalty.def_rrule(on=Dense)
def dense_rrule(layer):
    def pullback(dy):
        return cr.Tangent(
            weight=2 * dy * layer.weight,
            bias=cr.ZeroTangent(),
            activation=cr.NoTangent(),
        )

    return penalty(layer), pullback


@penalty.def_rrule(on=Chain)
def chain_rrule(chain):
    values, pullbacks = zip(*(cr.rrule(penalty, layer) for layer in chain), strict=True)

    def pullback(dy):
        # A Chain has one field, so the layers' tangents go inside it.
        return cr.Tangent(layers=[pull(dy)[0] for pull in pullbacks])

    return sum(values), pullback


def make_chain():
    first, second = jax.random.split(jax.random.key(0))
    return Chain(Dense.init(3, 2, jnp.tanh, key=first), Dense.init(2, 1, key=second))


penalty.def_example(lambda: (make_chain()[0],))
penalty.def_example(lambda: (make_chain(),))

if __name__ == "__main__":
    print(jax.grad(penalty)(make_chain()))
    for model in (make_chain()[0], make_chain()):
        print(cr.check_rrule(penalty, model))
