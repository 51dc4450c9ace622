import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from tests.check import gradient_cases, hard_cases, model_cases
from tests.check.gradient_cases import _rule
from tests.check.selection import some

pytestmark = pytest.mark.usefixtures("standard_promotion")


CASES = gradient_cases.CASES + hard_cases.CASES + model_cases.CASES
# The cases that `tolerances.py` names as the reasons for its thresholds.
PAIRS = [
    "bisection",
    "clip_beside_bound",
    "decay_from_zero",
    "fixed_point",
    "half_scan",
    "minimum",
    "naive_softplus",
    "rounding",
    "saturated_tanh",
    "sharp_attention",
]
QUICK = [case.name for case in gradient_cases.CASES]
QUICK += [name + ending for name in PAIRS for ending in ("", "_wrong")]


@functools.cache
def check(case):
    with jax.enable_x64(case.x64):
        return cr.check_rrule(case.fn, *case.make_args())


@pytest.mark.parametrize("case", some(CASES, every=3, quick=QUICK))
def test_the_verdict_and_the_path(case):
    report = check(case)
    assert report.status == ("pass" if case.correct else "fail"), report
    assert case.correct or report.findings[0].path == case.where


@pytest.mark.parametrize(
    ("name", "words", "index"),
    [
        ("weight_penalty_without_two", "a factor of 2", None),
        ("quotient_denominator_sign", "sign is wrong", None),
        ("log_cosh_loss_ignores_cotangent", "ignores its cotangent", None),
        ("square_matvec_not_transposed", "transpose", None),
        ("log_determinant_wrong", "transpose of the true", None),
        ("polar_angle_swapped", "swapped with that of args[1]", None),
        ("squared_modulus_without_conjugate", "conjugate", None),
        ("fourier_transform_wrong", "ChainRules and PyTorch", None),
        ("moments_ignore_variance", "ignores output[1]", None),
        ("faint_signal_zero_gradient", "all zeros", None),
        ("guarded_sqrt_masks_too_early", "NaN", (2,)),
        pytest.param(
            "one_in_many_wrong", "1 differ", (77_777,), marks=pytest.mark.slow
        ),
        ("one_in_a_sum_wrong", "1 differ", (31_337,)),
    ],
)
def test_diagnosis_and_location(name, words, index):
    (case,) = (c for c in CASES if c.name == name)
    finding = check(case).findings[0]
    assert words in finding.message
    assert index is None or finding.index == index


@pytest.mark.parametrize("seed", range(4))
def test_planted_faults_are_found(seed):
    rng = np.random.default_rng(seed)
    activation = [jnp.tanh, jax.nn.gelu, jnp.sin, jax.nn.softmax][seed % 4]
    sizes = rng.integers(2, 30, 2)
    scale = 10.0 ** rng.integers(-6, 7)
    params = {
        "w": rng.standard_normal(sizes, "f4") / 4,
        "x": rng.standard_normal(sizes[1], "f4"),
    }
    name = "wx"[rng.integers(2)]
    index = tuple(int(rng.integers(n)) for n in params[name].shape)

    def primal(p):
        return scale * activation(p["w"] @ p["x"])

    def with_fault(size):
        def pullback(p, dy):
            (gradient,) = jax.vjp(primal, p)[1](dy)
            return (
                {**gradient, name: gradient[name].at[index].add(size * scale * dy[0])},
            )

        return _rule(primal, pullback)

    assert cr.check_rrule(with_fault(0.0), params, seed=seed).ok
    (finding,) = cr.check_rrule(with_fault(0.01), params, seed=seed).findings
    assert (finding.path, finding.index) == (f"args[0]['{name}']", index)


def noisy(x):
    def on_host(x):
        seed = np.frombuffer(np.float64(x).tobytes(), np.uint32)
        return (x + np.random.default_rng(seed).normal(0, 30, x.shape)).astype(x.dtype)

    return jax.pure_callback(on_host, x, x, vmap_method="sequential")


@pytest.mark.parametrize(
    ("f", "x", "kind"),
    [
        (jnp.abs, [0.0, 1.0], "kink"),
        (jax.nn.relu, [1.0, 0.0], "kink"),
        (jax.nn.relu, np.arange(-200.0, 200), "kink"),
        (jnp.max, [3.0, 3.0], "kink"),
        (lambda x: jnp.clip(x**2, 0, 4), [2.0], "kink"),
        (jnp.floor, [2.0], "jump"),
        (jnp.sign, [0.0], "jump"),
        (jnp.sqrt, [0.0], "domain"),
        (jnp.log, [-1.0], "domain"),
        (jnp.argmax, [1.0], "untested"),
        (_rule(noisy, lambda x, g: (g,)), [1.0], "noise"),
    ],
)
def test_what_cannot_be_tested_is_inconclusive(f, x, kind):
    report = cr.check_rrule(f, jnp.array(x))
    assert (report.status, report.ok, report.findings[0].kind) == (
        "inconclusive",
        False,
        kind,
    )


def test_a_kink_excuses_no_slope_beyond_both_sides():
    f = _rule(lambda x: jnp.abs(x), lambda x, g: (50 * g,))
    assert cr.check_rrule(f, jnp.zeros(1)).status == "fail"


def test_a_solver_that_a_step_keeps_from_converging_does_not_hang():
    def solve(a):
        return hard_cases.iterate(lambda z: 1 - a * z, 0 * a, 1e-6)

    assert (
        cr.check_rrule(_rule(solve, lambda a, g: (-g,)), jnp.array(0.95)).status
        == "fail"
    )


def test_the_function_is_checked_at_its_own_dtype():
    """Traced with doubles, the cut would move and the wrong series go unused."""

    def pullback(x, dy):
        cut = jnp.finfo(x.dtype).eps ** 0.25
        return (dy * jnp.where(x < cut, -x / 6, (jnp.cos(x) - jnp.sin(x) / x) / x),)

    sinc = _rule(lambda x: jnp.sin(x) / x, pullback)
    assert cr.check_rrule(sinc, jnp.float32(0.01)).status == "fail"


@pytest.mark.parametrize(("leak", "status"), [(0.0, "pass"), (1e-3, "fail")])
def test_a_leaf_whose_true_gradient_is_zero(leak, status):
    q, k = np.random.default_rng(0).standard_normal((2, 4, 3), "f4")

    def attend(bias):
        return jax.nn.softmax(q @ (k + bias).T)

    f = _rule(attend, lambda b, dy: (jax.vjp(attend, b)[1](dy)[0] + leak * dy[0, 0],))
    assert cr.check_rrule(f, jnp.zeros(3)).status == status


def test_no_cause_is_given_where_one_number_fits_many():
    f = _rule(jnp.sin, lambda x, dy: (dy * jnp.cos(2 * x),))
    (finding,) = cr.check_rrule(f, 0.4).findings
    assert "factor" not in finding.message


def test_autodiff_cannot_overrule_a_slope_that_is_clearly_zero():
    def f(x):
        return jnp.cos(x) + jnp.abs(x) - jnp.sqrt(jax.lax.stop_gradient(x) ** 2)

    assert cr.check_rrule(f, 0.0).status == "fail"


def test_a_kink_smaller_than_the_tolerance_passes():
    assert cr.check_rrule(lambda x: x + 1e-6 * jnp.abs(x - 1), 1.0).ok
