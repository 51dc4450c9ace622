"""The launcher, and the choice of the CUDA kernels, against the mock driver."""

import functools
import re
import types

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from chainrax import interp
from chainrax.interp._backends.cuda import calls, launcher
from tests.interp.cuda import cases, host

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((8, 6, 2), np.float32)
COORDS = np.float32(RNG.uniform(-1, 6, (8, 40, 1)))


def step(backend, degree=1):
    sample = functools.partial(interp.sample, degree=degree, backend=backend)
    return jax.jit(jax.value_and_grad(lambda *a: (sample(*a) ** 2).sum(), (0, 1)))


def value():
    return interp.sample(IMAGES, COORDS, 1, backend="native").block_until_ready()


def launches_in(text):
    return len(re.findall(rf"custom.call.*{launcher.TARGET}", text))


def test_a_kernel_is_loaded_once(mock_driver):
    value()
    loads, launches = mock_driver.loads.value, mock_driver.launches.value
    jax.jit(lambda x: -interp.sample(x, COORDS, 1, backend="native"))(IMAGES).item(0)
    assert mock_driver.loads.value == loads
    assert mock_driver.launches.value == launches + 1


@pytest.mark.parametrize(
    ("axis_type", "degree", "grids"),
    [
        (AxisType.Auto, 1, 1),
        pytest.param(AxisType.Explicit, 3, 8, marks=pytest.mark.slow),
    ],
)
def test_a_sharded_batch_is_not_gathered(axis_type, degree, grids, mock_driver):
    coords = COORDS[:grids]
    expected = step("auto", degree)(IMAGES, coords)
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    divided = NamedSharding(mesh, jax.P("data"))
    args = jax.device_put((IMAGES, coords), (divided, divided if grids > 1 else None))
    before = mock_driver.launches.value
    with jax.set_mesh(mesh):
        compiled = step("native", degree).lower(*args).compile()
        found = jax.device_get(compiled(*args))
    assert "all-gather" not in compiled.as_text()
    assert mock_driver.launches.value - before == 4 * (2 if degree == 1 else 6)
    for pair in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert cases.distance(*pair, np.float32) < 30


@pytest.mark.parametrize(
    ("flags", "launches"),
    [
        ("--xla_gpu_deterministic_ops", 1),
        ("--xla_gpu_exclude_nondeterministic_ops='true' --other=false", 1),
        ("--xla_gpu_deterministic_ops=true --xla_gpu_deterministic_ops=false", 2),
    ],
)
def test_repeatable_scatters_are_xla_operations(
    flags, launches, mock_driver, monkeypatch
):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert launches_in(step("native").lower(IMAGES, COORDS).as_text()) == launches


def test_the_flags_may_be_in_a_file(tmp_path, monkeypatch):
    (tmp_path / "flags").write_text("--xla_gpu_deterministic_ops=1\n")
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags"))
    assert calls._must_be_repeatable()


@pytest.mark.parametrize(
    ("driver", "reason"),
    [
        (lambda folder: folder / "libcuda.so.1", "driver is missing .*libcuda"),
        (lambda _: host.build(""), "driver is too old .*lacks cu"),
    ],
)
def test_a_driver_that_cannot_serve(driver, reason, mock_driver, tmp_path):
    assert re.search(reason, host.open_driver(driver(tmp_path)))
    try:
        with pytest.raises(Exception, match=f'{reason}.*Use backend="auto"'):
            value()
    finally:
        host.open_driver(mock_driver.path)


def test_an_error_of_the_driver_is_named(mock_driver, monkeypatch):
    monkeypatch.setattr(host, "machine_code", lambda _: bytes(8))
    with pytest.raises(
        Exception, match="cuLibraryLoadData gave CUDA_ERROR_INVALID_IMAGE"
    ):
        interp.sample(IMAGES[:1], COORDS[:1], 0, backend="native").block_until_ready()


def test_a_misaligned_array_is_refused(mock_driver, monkeypatch):
    monkeypatch.setattr(mock_driver.misalignment, "value", 4)
    with pytest.raises(Exception, match="multiple of 16 bytes"):
        value()


@pytest.mark.parametrize(
    ("capabilities", "reason"),
    [
        (["9.0", "9.0"], "^$"),
        (["9.0", "8.0"], r"differ.*8.0, 9.0"),
        (["gfx942"], "no NVIDIA"),
    ],
)
def test_the_cards_that_one_kernel_serves(capabilities, reason):
    cards = [types.SimpleNamespace(compute_capability=x) for x in capabilities]
    assert re.search(reason, launcher.card_obstacle(cards))
