"""Kernels in half precision: the right one passes, and a slip of 2% fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import chainrax as cr
from tests.check import kernel_cases
from tests.check.gradient_cases import _rule
from tests.check.kernel_cases import KERNELS, Kernel, compiled, in_pallas, on_host

pytestmark = pytest.mark.usefixtures("standard_promotion")

BF16, F16 = jnp.bfloat16, jnp.float16


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), BF16)


@pytest.mark.parametrize("name", KERNELS)
def test_the_label(name):
    kernel, args = KERNELS[name], KERNELS[name].args(np.float32)

    @jax.jit
    def by_autodiff(*args):
        y, pullback = jax.vjp(kernel.plain, *args)
        dy = jnp.cos(np.arange(y.size, dtype="f4")).reshape(y.shape)
        return dy, pullback(dy)

    dy, expected = by_autodiff(*args)
    actual = kernel.backward(np, *map(np.asarray, (*args, dy)))
    cr.test_approx(tuple(actual), expected, rtol=1e-4)


# benchmarks/checker.py has every combination.
@pytest.mark.parametrize(
    ("name", "run", "dtype"),
    [
        ("rms_norm", in_pallas, BF16),
        ("softmax", on_host, BF16),
        ("rms_norm", compiled, BF16),
        slow("attention", in_pallas, F16),
        slow("layer_norm", on_host, F16),
        slow("reglu", compiled, F16),
        slow("cross_entropy", compiled, F16),
    ],
)
def test_the_right_kernel_passes_and_a_slip_fails(name, run, dtype):
    kernel, args = KERNELS[name], KERNELS[name].args(dtype)
    right = cr.check_rrule(kernel.rule(run), *args)
    assert right.ok, right
    assert right.resolution <= 0.02
    (finding,) = cr.check_rrule(kernel.rule(run, 1.02), *args).findings
    assert (finding.status, finding.path) == ("fail", f"args[{len(args) - 1}]")
    assert finding.error == pytest.approx(0.02, abs=0.005)


@pytest.mark.parametrize("has_reference", [False, True])
def test_a_slight_term_that_is_missing_shows_along_an_invariance(has_reference):
    def backward(xp, x, dy):
        return [kernel_cases.inverse_rms(x) * dy]

    kernel = Kernel(kernel_cases.rms_norm, backward, [(2, 2048)])
    reference = kernel.plain if has_reference else None
    f, args = kernel.rule(compiled), kernel.args(BF16)
    assert cr.check_rrule(f, *args, reference=reference).status == "fail"


def test_stairs_that_look_like_a_kink_hide_no_slip():
    kernel = Kernel(
        lambda xp, x: 30 * xp.tanh(x / 30),
        lambda xp, x, dy: [dy * (1 - xp.tanh(x / 30) ** 2)],
        [(8, 64)],
    )
    report = cr.check_rrule(kernel.rule(compiled, 0.98), *kernel.args(BF16, 2), seed=1)
    assert report.status == "fail"


@pytest.mark.slow
def test_slips_that_cancel_in_the_whole_gradient():
    def backward(xp, x, dy):
        (dx,) = kernel_cases.softmax_backward(xp, x, dy)
        return [dx * xp.where(xp.arange(64) < 32, 1.04, 0.96)[:, None]]

    kernel = Kernel(kernel_cases.softmax, backward, [(64, 64)])
    assert cr.check_rrule(kernel.rule(compiled), *kernel.args(BF16, 3)).status == "fail"


@pytest.mark.slow
def test_a_kernel_on_its_kink_is_inconclusive():
    kernel = KERNELS["reglu"]
    x, gate = kernel.args(BF16, 1)
    gate = gate.at[:, ::5].set(0)
    report = cr.check_rrule(kernel.rule(compiled), x, gate, fixed="args[0]", seed=1)
    assert report.status == "inconclusive"


def test_a_check_that_could_not_see_a_slip_is_no_pass():
    kernel = Kernel(lambda xp, x: 300 + x * x, lambda xp, x, dy: [2 * x * dy], [(2,)])
    x = jnp.array([0.9, -1.3], BF16)
    report = cr.check_rrule(kernel.rule(compiled), x)
    assert [x.kind for x in report.findings] == ["resolution"]
    assert report.resolution > 0.02
    assert cr.check_rrule(kernel.rule(compiled), x, reference=kernel.plain).ok


def test_a_slip_in_the_code_for_half_precision_alone_is_found():
    def pullback(x, dy):
        slip = 1.03 if x.dtype == BF16 else 1
        return on_host(lambda xp, x, dy: [slip * dy * np.cos(x)], [x.shape], x, dy)

    def sine(x):
        return on_host(lambda xp, x: [np.sin(x)], [x.shape], x)[0]

    f = _rule(sine, lambda *operands: tuple(pullback(*operands)))
    assert cr.check_rrule(f, normal(16)).status == "fail"


def test_a_callback_that_rounds_inside_is_not_taken_for_a_finer_one():
    def rounded(x):
        return x.astype(BF16).astype(np.float32)

    kernel = Kernel(
        lambda xp, x: xp.sin(rounded(x)), lambda xp, x, dy: [dy * xp.cos(x)], [(16,)]
    )
    assert cr.check_rrule(kernel.rule(on_host), normal(16)).ok


def test_a_grid_with_an_accumulator_a_mask_and_a_ragged_block():
    def lower_sums(x):
        def kernel(x, out):
            @pl.when(pl.program_id(0) == 0)
            def start():
                out[...] = jnp.zeros_like(out)

            rows = 4 * pl.program_id(0) + jnp.arange(4)[:, None]
            is_seen = (rows >= jnp.arange(8)) & (rows < 10)
            out[...] += jnp.where(is_seen, 0.3 * x[...] ** 2, 0).sum(0)

        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((8,), x.dtype),
            grid=(3,),
            in_specs=[pl.BlockSpec((4, 8), lambda i: (i, 0))],
            interpret=True,
        )(x)

    def check(diagonal):
        f = _rule(lower_sums, lambda x, dy: (jnp.tril(0.6 * x * dy, diagonal),))
        return cr.check_rrule(f, normal(10, 8))

    assert check(0).ok
    row, column = check(-1).findings[0].index
    assert row == column


@pytest.mark.slow
def test_the_blocked_attention_that_ships_with_jax():
    splash = pytest.importorskip("jax.experimental.pallas.ops.tpu.splash_attention")
    mask = splash.MultiHeadMask([splash.CausalMask((128, 128))])
    attend = splash.make_splash_mha_single_device(mask, interpret=True)
    q, k, v = (normal(1, 128, 128, seed=seed) for seed in range(3))
    cr.test_rrule(lambda q, k: attend(q, k, v), q / 8, k)
