"""No digit of a label or a coordinate is lost, and no point to rounding."""

import functools

import jax
import numpy as np
import pytest
import scipy.ndimage

from chainrax import interp
from chainrax.interp import BSpline, NoInterp

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [
        ("constant", np.uint32),
        ("grid-constant", np.int32),
        ("nearest", np.int32),
        ("mirror", np.int32),
        ("reflect", np.uint32),
        ("wrap", np.int8),
        ("grid-wrap", np.int32),
    ],
)
def test_order_zero_picks_scipy_s_labels(mode, dtype):
    limits = np.iinfo(dtype)
    labels = RNG.integers(limits.min, limits.max, (5, 6), dtype)
    coords = [RNG.integers(-40, 40, 500) / 4, RNG.integers(-3, 9, 500)]
    options = {"order": 0, "mode": mode, "cval": limits.max - 2}
    np.testing.assert_array_equal(
        interp.map_coordinates(labels, coords, **options),
        scipy.ndimage.map_coordinates(labels, coords, **options),
        strict=True,
    )


def test_labels_of_64_bits_survive_or_are_refused():
    labels = np.array([2**62 + 1, -7])
    with pytest.raises(ValueError, match=r"need 64 bits.*jax_enable_x64"):
        interp.map_coordinates(labels, [[0]], order=0)
    with pytest.raises(ValueError, match="too few digits for the integer 4611686"):
        interp.interpolate(labels, BSpline(0))
    with jax.enable_x64(True):
        picked = interp.map_coordinates(labels, [[0.2, 0.9]], order=0)
        narrow = interp.map_coordinates(labels, [[0, 1]], np.uint8, order=0)
    assert (picked.tolist(), narrow.tolist()) == (labels.tolist(), [255, 0])


@pytest.mark.parametrize("order", [0, 1, 3])
def test_booleans_are_true_from_one_half(order):
    mask, coords = RNG.random((9, 9)) < 0.4, RNG.uniform(-1, 9, (2, 200))
    np.testing.assert_array_equal(
        interp.map_coordinates(mask, coords, order=order),
        scipy.ndimage.map_coordinates(mask, coords, float, order=order) >= 0.5,
        strict=True,
    )


def test_big_endian_arrays():
    data, at = np.arange(6).reshape(2, 3).astype(">i2"), np.full((2, 1), 0.5, ">f8")
    assert interp.map_coordinates(data, at, ">f4", order=1).tolist() == [2]
    rows = interp.interpolate(data, [BSpline(1)], points=np.array([0, 2], ">f4"))
    assert rows(at[0, 0]).tolist() == [0.75, 1.75, 2.75]


class Foreign:
    """An array of another library, as those of pandas, Pillow and PyTorch are."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.array, dtype)


@pytest.mark.parametrize("wrap", [list, Foreign, np.ndarray.tolist])
def test_no_container_hides_a_byte_order_or_a_large_label(wrap):
    labels = np.array([[5, 1], [2, 3]], ">i8")
    assert interp.map_coordinates(wrap(labels), [0, 0], order=0) == 5
    with pytest.raises(ValueError, match="need 64 bits"):
        interp.map_coordinates(wrap(labels + 2**33), [0, 0], order=0)


def test_order_zero_keeps_the_outer_half_cells_beside_a_nan_fill():
    data, coords = RNG.random((3, 4), np.float32), np.indices((24, 24)) / 4 - 1
    options = {"order": 0, "mode": "grid-constant", "cval": np.nan}
    np.testing.assert_array_equal(
        interp.map_coordinates(data, coords, **options),
        scipy.ndimage.map_coordinates(data, coords, **options),
    )


def test_float64_coordinates_keep_their_digits_on_float32_data(x64):
    ramp, start = np.arange(50, dtype=np.float32), 1.7e9 + 0.123
    times = start + 0.01 * np.arange(50)
    for spline in (
        interp.interpolate(ramp, BSpline(1)).scale(origin=start, spacing=0.01),
        interp.interpolate(ramp, BSpline(3), points=times),
    ):
        np.testing.assert_allclose(spline(times), ramp, atol=1e-3, strict=True)
        np.testing.assert_allclose(spline.gradient(times[9]), np.float32([100]), 1e-3)


START = 1_700_000_003
MINUTES = np.float32([0, 1, 2, 3, 4])
CLOCKS = {
    "scaled": lambda spec: interp.interpolate(MINUTES, spec).scale(
        origin=START, spacing=60
    ),
    "points": lambda spec: interp.interpolate(
        MINUTES, spec, points=START + 60 * np.arange(5)
    ),
    "both": lambda spec: interp.interpolate(
        MINUTES, spec, points=1e9 + np.arange(5)
    ).scale(origin=START - 6e10, spacing=60),
}


@pytest.mark.parametrize("kind", CLOCKS)
def test_time_stamps_keep_their_digits_or_are_refused(kind):
    clock, seconds = CLOCKS[kind](BSpline(1)), np.array([0, 1, 59, 121, 240])
    stamps, read = START + seconds, jax.jit(lambda clock, at: clock(at))
    for found in (clock(stamps), clock(1.0 * stamps), read(clock, stamps)):
        np.testing.assert_allclose(found, seconds / 60, atol=1e-6)
    assert np.isnan(read(clock, np.r_[-START, 0, 1, START - 31, START + 271])).all()
    with pytest.raises(ValueError, match=r"float32 has too few digits.*Pass integers"):
        read(clock, 1.0 * stamps)


def test_time_stamps_keep_their_digits_in_an_integral_and_round_a_period():
    clock = CLOCKS["scaled"](BSpline(1))
    assert clock.integral(START + 30, START + 90.0) == pytest.approx(60)
    ring = interp.interpolate(MINUTES, BSpline(1, boundary="periodic")).scale(
        spacing=60
    )
    stamps = START + np.arange(3)
    for found in (ring(1.0 * stamps), jax.jit(ring)(stamps)):
        np.testing.assert_allclose(found, stamps % 300 / 60, atol=1e-6)


def test_traced_time_stamps_give_nan_and_trainable_ones_a_warning():
    table = functools.partial(interp.interpolate, MINUTES, BSpline(1), fill=0.0)
    stamps = START + 3600 * np.arange(5)
    assert np.isnan(jax.jit(lambda x: table(points=x)(x[1]))(stamps))
    assert np.isnan(jax.jit(lambda x: table().scale(origin=x, spacing=60)(x))(START))
    with pytest.warns(UserWarning, match="trainable axes are float32") as caught:
        table(points=stamps).scale(trainable=True)
    assert caught[0].filename == __file__


def test_integers_that_the_result_cannot_hold_are_refused_or_nan():
    labels = np.int32([5, 2**24 + 1, 2**30, 2**31 - 1])[None, :, None]
    stamps = np.int32(START + 60 * np.arange(4))[None, :, None]
    at = np.arange(4.0)[None, :, None]
    for call in [
        lambda: interp.sample(labels, at, 0),
        lambda: interp.sample(stamps, at, 1),
        lambda: interp.grid_sample(labels, at, "nearest"),
    ]:
        with pytest.raises(ValueError, match="too few digits"):
            call()
    traced = jax.jit(lambda labels: interp.sample(labels, at, 0))(labels)
    np.testing.assert_array_equal(traced.ravel(), [5, np.nan, 2**30, np.nan])
    # Loud audio is rounded like any other measurement.
    np.testing.assert_allclose(interp.sample(labels, at, 1), labels, rtol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("mode", "order"), [("constant", 3), ("grid-constant", 1)])
def test_integers_of_any_range_are_scipy_s_under_transforms(mode, order):
    rng, options = np.random.default_rng(0), {"order": order, "mode": mode, "cval": 7}
    counts, at = rng.integers(-(2**30), 2**30, 9, "i4"), np.float32([[-0.3, 1.1, 3]])
    expected = scipy.ndimage.map_coordinates(counts, at, **options)
    read = jax.jit(lambda counts, at: interp.map_coordinates(counts, at, **options))
    (found,) = jax.vmap(read, (0, None))(counts[None], at)
    np.testing.assert_array_equal(found, expected, strict=True)
    slopes = jax.grad(lambda at: (read(counts, at).astype("f4") * at[0]).sum())(at)
    np.testing.assert_array_equal(slopes[0], expected.astype("f4"), strict=True)


@pytest.mark.parametrize(
    ("low", "dtype", "order"),
    [(10**8, "i4", 1), (-(2**31), "i4", 3), (2**32 - 100, "u4", 3), (0, "u4", 3)],
)
def test_large_counts_are_scipy_s_above_order_zero(low, dtype, order):
    counts = (low + 99 * RNG.integers(0, 2, 30)).astype(dtype)
    at = np.float32([RNG.uniform(-2, 32, 50)])
    read = functools.partial(interp.map_coordinates, order=order, cval=7)
    expected = scipy.ndimage.map_coordinates(counts, at, order=order, cval=7)
    np.testing.assert_array_equal(jax.jit(read)(counts, at), expected, strict=True)


def test_a_real_output_does_not_drop_an_imaginary_part():
    field = np.complex64([1 + 2j, 3 - 1j])
    assert interp.map_coordinates(field, [0.5], np.float32, order=1) == 2 + 0.5j


@pytest.mark.parametrize("extrapolate", ["fill", "blend", "flat", "reflect"])
def test_a_scaled_spline_holds_its_own_ends_with_their_slopes(extrapolate):
    spline = interp.interpolate(
        np.arange(10.0), BSpline(1, grid="on_grid"), extrapolate=extrapolate
    )
    first, last = RNG.uniform(-30, 30, (2, 300))
    first, last = first[abs(last - first) > 1], last[abs(last - first) > 1]

    @jax.vmap
    def at_the_ends(spacing, ends):
        scaled = spline.scale(origin=ends[0], spacing=spacing)
        return scaled(ends), scaled.gradient(ends[0])[0] * spacing

    values, slopes = at_the_ends((last - first) / 9, np.stack([first, last], -1))
    np.testing.assert_allclose(values, [[0, 9]] * len(first), atol=1e-4)
    np.testing.assert_allclose(slopes, 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("grid", "extrapolate", "ends"),
    [
        ("on_grid", "fill", [0, 27]),
        ("on_cell", "fill", [-0.5, 27.5]),
        ("on_grid", "flat", [0, 27]),
        ("on_grid", "reflect", [0, 27]),
    ],
)
def test_a_point_that_rounding_puts_outside_is_inside(grid, extrapolate, ends, backend):
    ramp = np.tile(np.arange(28, dtype=np.float32)[None, :, None, None], (1, 1, 2, 1))
    rows = np.r_[ends, ends] + [-2e-6, 4e-6, -1e-3, 1e-3]
    options = {"grid": grid, "extrapolate": extrapolate, "backend": backend}
    options["boundary"] = "line"
    values, pullback = jax.vjp(
        lambda coords: interp.sample(ramp, coords, 1, fill=-5.0, **options),
        np.float32([[[row, 0.5] for row in rows]]),
    )
    np.testing.assert_allclose(values[0, :2, 0], ends, atol=1e-5)
    slopes = pullback(np.ones_like(values))[0][0, :, 0]
    beyond = -1 if extrapolate == "reflect" else 0
    np.testing.assert_allclose(slopes, [1, 1, beyond, beyond], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("degree", "neighbour"), [(0, 0), (2, 1 / 8), (3, 1 / 6)])
def test_integer_coordinates_are_exact_beyond_float32(degree, neighbour):
    signal = RNG.integers(-99, 99, 2**24 + 200).astype(np.float32)
    at = np.r_[2**23 + np.arange(99), 2**24 + np.arange(99)]
    expected = signal[at] + neighbour * (
        signal[at - 1] - 2 * signal[at] + signal[at + 1]
    )
    read = functools.partial(interp.map_coordinates, order=degree, prefilter=False)
    spec = [NoInterp(), BSpline(degree)]
    for values in (
        read(signal, [at], mode="grid-constant"),
        read(signal[:, None], [at, 0]),
        interp.sample(
            signal[None, :, None], at[None, :, None], degree, prefilter=False
        ).ravel(),
        interp.interpolate(signal[None], spec, prefilter=False)(0.0, at),
    ):
        np.testing.assert_allclose(values, expected, atol=1e-3)


def test_long_integer_coordinates_among_floats_are_refused():
    def read(signal):
        return interp.map_coordinates(signal, [2**24 + 1, 0.5], order=1)

    with pytest.raises(ValueError, match=r"rounded to float32.*all integers"):
        jax.eval_shape(read, jax.ShapeDtypeStruct((2**25, 2), np.float32))
