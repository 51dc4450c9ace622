import enum
import io
import os
import tracemalloc
import types
import zlib
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding

from chainrax import interp
from chainrax.layers import Chain, Dense, MaxPool, astype, freeze, load, save

HERE = Path(__file__).parent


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
    assert_same(load(HERE / "format_1.msgpack", state(0.0)), state(7.0))


class Phase(enum.Enum):
    WARM_UP = 0
    DECAY = 1


def rich_state(value):
    """What `format_2.msgpack` holds for 7.0, as Python 3.11 wrote it."""
    mask = np.float32([value, 0, 1])
    return state(value) | {
        "masked": Chain(lambda x: x * mask, lambda x: x.reshape(7, 11), MaxPool(2)),
        "phase": Phase(value > 0),
        "weak": jnp.asarray(value),
    }


def test_format_version_2_still_opens():
    file, like = HERE / "format_2.msgpack", rich_state(0.0)
    loaded = load(file, like)
    assert loaded.pop("masked")[0](1).tolist() == [7, 0, 1]
    assert (loaded.pop("phase"), loaded.pop("weak").weak_type) == (Phase.DECAY, True)
    assert_same(loaded, state(7.0))
    with pytest.raises(ValueError, match=r"\['model'\]\.layers\[1\]"):
        load(file, like | {"model": like["model"].set(1, lambda x: -x)})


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
    notes = range(content.index(b'{"parts"'), content.rindex(b"}"))
    for place in {*range(len(content))} - {*notes} | {*notes[::100]}:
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
        (lambda m: m[1:], r"layers\[0\]\.bias, which the model lacks"),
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


@pytest.mark.parametrize(
    "leaf",
    [np.array(["a"]), types.SimpleNamespace(w=1.0), 2**70, np.ma.masked_equal([0], 0)],
)
def test_what_would_be_lost_is_refused_and_the_old_file_kept(path, leaf):
    with pytest.raises(
        TypeError, match=r"model\['extra'\] is .* (cannot be stored|lost)"
    ):
        save(path, state(1.0) | {"extra": leaf})
    assert load(path, state(0.0))["step"] == 7


def test_any_byte_order_and_a_long_file_name(tmp_path):
    path, saved = tmp_path / ("m" * 250), {"w": np.array([1, 2], ">f4"), "note": "text"}
    save(path, saved)
    assert load(path, saved)["w"].tolist() == [1, 2]


def test_other_errors(path):
    path.write_bytes(
        serialization.msgpack_serialize({"format": "chainrax", "version": 3})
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


def awkward_arrays():
    """Sizes around the one from which arrays are streamed, in every layout."""
    numbers = np.arange(90_000, dtype="f4").reshape(300, 300)
    sizes = {str(n): np.arange(n).astype("u1") for n in (0, 65_530, 65_535, 65_536)}
    return sizes | {
        "transposed": numbers.T,
        "strided": numbers[::2],
        "half": numbers.astype(jnp.bfloat16),
        "mask": numbers > 7,
        "number": np.array(1j),
    }


@pytest.mark.parametrize("chunk", [2**30, 100_000], ids=["whole", "in chunks"])
def test_the_bytes_are_those_that_flax_writes(path, chunk, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk)
    arrays = awkward_arrays()
    save(path, arrays)
    leaves = {f"model[{name!r}]": array for name, array in arrays.items()}
    extras = serialization.msgpack_restore(path.read_bytes())["extras"]
    checksums = {name: zlib.crc32(x.tobytes()) for name, x in (leaves | extras).items()}
    assert path.read_bytes() == serialization.msgpack_serialize(
        {"format": "chainrax", "version": 2, "leaves": leaves, "checksums": checksums}
        | {"extras": extras}
    )
    chex.assert_trees_all_equal(load(path, arrays), arrays, strict=True)


def test_damage_in_and_around_a_large_array(path):
    like = {"w": np.zeros(2**14, "f4")}
    save(path, like)
    content = path.read_bytes()
    for place in [
        *range(content.index(bytes(16))),
        40_000,
        *range(len(content) - 12, len(content)),
    ]:
        flipped = content[:place] + bytes([content[place] ^ 64]) + content[place + 1 :]
        for damaged in (content[:place], flipped, content + b"0"):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"state\.msgpack"):
                load(path, like)


def test_a_loaded_array_can_be_donated(path):
    save(path, np.ones(2**15, "f4"))
    loaded = load(path, jax.ShapeDtypeStruct((2**15,), "f4"))
    assert np.all(np.array(jax.jit(lambda x: x + 1, donate_argnums=0)(loaded)) == 2)


@pytest.mark.parametrize("error", [MemoryError, OSError])
@pytest.mark.parametrize("step", [(msgpack, "Unpacker"), (zlib, "crc32")])
def test_a_fault_of_the_machine_is_not_called_damage(path, step, error, monkeypatch):
    def fail(*_, **__):
        raise error

    like = state(0.0)
    monkeypatch.setattr(*step, fail)
    with pytest.raises(error):
        load(path, like)


def test_no_number_is_cut_to_32_bits(path):
    wide = {"n": np.array([2**40 + 1]), "x": np.array([0.1])}
    save(path, wide)
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), wide)
    chex.assert_trees_all_equal(load(path, like), wide, strict=True)
    placed = jax.ShapeDtypeStruct((1,), "i8", sharding=jnp.ones(1).sharding)
    with pytest.raises(ValueError, match=r"\['n'\] is int64.*jax_enable_x64"):
        load(path, like | {"n": placed})


def test_python_numbers_come_back_whole_through_an_abstract_tree(path):
    save(path, numbers := [2**40, 0.1, 1j, True])
    assert load(path, jax.eval_shape(lambda: [0, 0.0, 0j, False])) == numbers
    with pytest.raises(ValueError, match="int64 in the file"):
        load(path, jax.eval_shape(lambda: [0.0, 0.0, 0j, False]))


def test_leaves_get_the_sharding_that_like_asks_for(path):
    mesh = jax.make_mesh((4,), "d", (AxisType.Explicit,), devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, jax.P("d"))
    saved = [np.arange(8, dtype="f4"), jax.random.split(jax.random.key(0), 4)]
    save(path, saved)
    placed = jax.device_put(saved, sharding)
    described = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in saved
    ]
    deviceless = sharding.update(mesh=mesh.abstract_mesh)
    abstract = [x.update(sharding=deviceless) for x in described]
    results = [load(path, placed), load(path, described)]
    with jax.set_mesh(mesh):
        traced = jax.eval_shape(lambda x: x, placed)
        results += [load(path, abstract), load(path, traced)]
    for loaded in results:
        assert [leaf.sharding for leaf in loaded] == [sharding, sharding]
        np.testing.assert_array_equal(loaded[0], saved[0])
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        load(path, abstract)


@pytest.mark.parametrize("trainable", [False, True])
def test_the_axes_of_an_interpolant_are_stored(path, trainable):
    def build(k):
        points = (np.float32([0, 1, 3 + k]),)
        spline = interp.interpolate(
            np.float32([0, 1, 5]), interp.BSpline(1), points=points
        )
        return Chain(freeze(spline.scale(origin=k, spacing=k, trainable=trainable)))

    save(path, build(2.0))
    assert load(path, build(1.0))(8.0) == build(2.0)(8.0) == 3


class Access(enum.Flag):
    READ, WRITE = 1, 2


class Level(enum.IntEnum):
    LOW, HIGH = 0, 1


def test_strings_enums_and_dtypes_come_back(path):
    saved = [1, "max", Phase.DECAY, Level.HIGH, ~Access(0), Access(0), np.dtype("f2")]
    like = [0, "", Phase.WARM_UP, Level.LOW, Access.READ, Access.READ, np.dtype("f4")]
    save(path, saved)
    assert list(map(repr, load(path, like))) == list(map(repr, saved))
    for other in None, Phase.DECAY, 3:
        with pytest.raises(ValueError, match=r"model\[1\]"):
            load(path, [0, other, *like[2:]])
    with pytest.raises(ValueError, match=r"model\[2\] is the enum 'DECAY'"):
        load(path, [0, "", Access.READ, *like[3:]])


def test_a_leaf_promotes_as_the_saved_one_did(path, standard_promotion):
    kinds = [0.5, jnp.asarray(0.5), jnp.float32(0.5)], [jnp.full(2, 0.5), jnp.ones(2)]
    half = jnp.ones((), jnp.bfloat16)
    for saved in *kinds[0][1:], *kinds[1]:
        save(path, saved)
        for like in *kinds[saved.ndim], np.array(saved), jax.eval_shape(lambda: saved):  # noqa: B023
            chex.assert_trees_all_equal(
                half * load(path, like), half * saved, strict=True
            )


@pytest.mark.parametrize("sizes", [[2**21], [2**13] * 256], ids=["large", "many"])
def test_no_array_is_read_before_all_shapes_fit(path, sizes):
    saved = [*(np.zeros(size, "f4") for size in sizes), np.zeros(1, "f4")]
    save(path, saved)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"has shape \(1,\)"):
            load(path, [*saved[:-1], np.zeros(2, "f4")])
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("header", [0xDF, 0xDD, 0xDB, 0xC6, 0xC9])
def test_a_damaged_length_is_not_followed(path, header, monkeypatch):
    class Counting(io.BytesIO):
        def read(self, size):
            counts.append(size)
            return super().read(size)

    like, counts = {"w": np.zeros(2**18, "f4")}, []
    save(path, like)
    start, _, rest = path.read_bytes().partition(b"leaves")
    damage = b"leaves" + bytes([header, 0, 15, 255, 255]).ljust(64, b"\0")
    monkeypatch.setattr(
        "builtins.open", lambda *_: Counting(start + damage + rest[64:])
    )
    with pytest.raises(ValueError, match="damaged"):
        load(path, like)
    assert 0 < sum(counts) < 2**17
