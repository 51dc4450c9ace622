import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from chainrax.layers import (
    Chain,
    Dense,
)
from tests.layers.models import KEY, X, build


def test_names_indices_slices_and_iteration():
    model = build()
    assert model["head"] is model[-1] is list(model)[2]
    assert ("head" in model, "tail" in model) == (True, False)
    assert (len(model[:"head"]), len(model["head":])) == (2, 1)
    np.testing.assert_array_equal(model[2:](model[:2](X)), jax.jit(model)(X))
    assert "head=Dense(weight=float32[4,2], bias=float32[2]),  # 10 parameters" in repr(
        model
    )
    assert repr(model).endswith("# 26 parameters")


HIDDEN = Dense.init(3, 3, key=KEY)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: Chain(jnp.sin, Chain(build()))(X[:, :2]),
            r"layers\[1\]\.layers\[0\]\.layers\[0\].*3 input features, but got 2",
        ),
        (lambda: Chain(lambda x: HIDDEN(x)), "captures a Dense"),
        (lambda: Chain(functools.partial(Dense.__call__, HIDDEN)), "captures a Dense"),
        (lambda: Chain(HIDDEN.__call__), "captures a Dense"),
        (lambda: Chain([HIDDEN]), "Unpack it"),
        (lambda: Chain(Dense), "Make an instance"),
        (lambda: build()["tail"], "no entry 'tail'"),
        (lambda: build()[3], "has 3 entries"),
        (lambda: Chain({"a": HIDDEN}), r"Chain\(\*\*layers\)"),
        (lambda: Chain(3), "cannot be called"),
        (lambda: Chain(strict=HIDDEN), "'strict' is True or False"),
        (lambda: Chain(layers=HIDDEN), "'layers' is reserved"),
        (lambda: build().replace(layers=[HIDDEN]), "1 layers for the 3 names"),
        (lambda: Chain(jnp.linalg.inv)(X), r"Raised by inv at layers\[0\] of Chain"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises((TypeError, ValueError, LookupError), match=message):
        action()
