"""What tests/release does not hold: a layer as an NNX module."""

import pickle
from pathlib import Path

import jax.numpy as jnp


def test_an_nnx_module_of_the_first_release_opens_and_pickles_by_public_names():
    module = pickle.loads(Path(__file__).with_name("nnx_0.1.0.pickle").read_bytes())
    again = pickle.dumps(module)
    assert b"chainrax.layers._" not in again
    assert pickle.loads(again)(jnp.ones(2)) == 2
