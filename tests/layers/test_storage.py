import os
import types
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

from chainrax.layers import Chain, Dense, astype, freeze, load, save


def state(value):
    layer = Dense(jnp.full((2, 3), value, jnp.bfloat16), jnp.full(3, value), jnp.tanh)
    return {
        "model": Chain(layer, lambda x: x),
        "key": jax.random.key(int(value)),
        "step": int(value),
    }


def assert_same(a, b):
    a, b = ({**x, "key": jax.random.key_data(x["key"])} for x in (a, b))
    chex.assert_trees_all_equal(a, b)


@pytest.fixture
def path(tmp_path):
    save(tmp_path / "state.msgpack", state(7.0))
    return tmp_path / "state.msgpack"


def test_a_round_trip(path):
    assert_same(load(path, state(0.0)), state(7.0))
    assert_same(
        load(path, jax.eval_shape(lambda: state(0.0)) | {"step": 0}), state(7.0)
    )


def test_format_version_1_still_opens():
    assert_same(
        load(Path(__file__).with_name("format_1.msgpack"), state(0.0)), state(7.0)
    )


def test_foreign_layers_and_freezing(path):
    saved, fresh = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    save(path, Chain(saved))
    loaded = load(path, Chain(freeze(fresh)))
    np.testing.assert_array_equal(loaded(jnp.ones(2)), saved(jnp.ones(2)))


def test_a_crash_leaves_the_old_file(path, monkeypatch):
    def crash(_):
        raise OSError("the disk is full")

    monkeypatch.setattr(os, "fsync", crash)
    with pytest.raises(OSError, match="disk is full"):
        save(path, state(1.0))
    assert os.listdir(path.parent) == [path.name]
    assert load(path, state(0.0))["step"] == 7


def test_no_cut_and_no_flipped_bit_gives_other_numbers(path):
    content, like = path.read_bytes(), state(0.0)
    for place in range(len(content)):
        flipped = content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
        for damaged in (content[:place], flipped):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"state\.msgpack"):
                load(path, like)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m: m.set(0, m[0].replace(bias=jnp.ones(4))),
            r"layers\[0\]\.bias has shape \(3,\)",
        ),
        (lambda m: astype(m, jnp.float32), r"layers\[0\]\.weight .*bfloat16"),
        (lambda m: m.set(1, m[0]), r"it has no .*layers\[1\]\.weight"),
        (lambda m: m[1:], r"no place for its .*layers\[0\]\.bias"),
    ],
)
def test_another_model_is_refused(path, change, message):
    like = state(0.0)
    with pytest.raises(ValueError, match=rf"state\.msgpack.*{message}"):
        load(path, like | {"model": change(like["model"])})


def test_named_entries_may_be_renamed_but_not_swapped(path):
    first, second = Dense(jnp.ones((1, 1))), Dense(jnp.zeros((1, 1)))
    save(path, Chain(body=freeze(first), head=second))
    assert load(path, Chain(body=second, out=second))["body"].weight == 1
    with pytest.raises(ValueError, match=r"model\.head\.weight is model\.layers\[1\]"):
        load(path, Chain(head=first, body=first))


@pytest.mark.parametrize("leaf", [np.array(["a"]), types.SimpleNamespace(w=1.0), 2**70])
def test_what_would_be_lost_is_refused_and_the_old_file_kept(path, leaf):
    with pytest.raises(TypeError, match=r"model\['extra'\] is .* cannot be stored"):
        save(path, state(1.0) | {"extra": leaf})
    assert load(path, state(0.0))["step"] == 7


def test_any_byte_order_and_a_long_file_name(tmp_path):
    path, saved = tmp_path / ("m" * 250), {"w": np.array([1, 2], ">f4"), "note": "text"}
    save(path, saved)
    assert load(path, saved)["w"].tolist() == [1, 2]


def test_other_errors(path):
    path.write_bytes(
        serialization.msgpack_serialize({"format": "chainrax", "version": 2})
    )
    with pytest.raises(ValueError, match="Upgrade chainrax"):
        load(path, state(0.0))
    with pytest.raises(TypeError, match=r"save\(path, model\)"):
        save(state(0.0), path)
    for model in (object(), Chain(jnp.sin)):
        with pytest.raises(TypeError, match="pytree of arrays"):
            save(path, model)
    with pytest.raises(IsADirectoryError, match="is a folder"):
        save(path.parent, state(0.0))
    with pytest.raises(FileNotFoundError, match="folder"):
        save(path.parent / "absent" / "file", state(0.0))


def test_flax_serializes_a_chain_with_functions():
    saved, fresh = (state(value)["model"] for value in (7.0, 0.0))
    chex.assert_trees_all_equal(
        serialization.from_bytes(fresh, serialization.to_bytes(saved)), saved
    )
