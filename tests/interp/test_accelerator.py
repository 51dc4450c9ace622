"""The form that the XLA back end takes on accelerators, run on the CPU."""

import re

import jax
import numpy as np
import pytest

from chainrax import interp
from chainrax.interp._backends import xla
from tests.interp import test_kernel

IMAGES = np.ones((2, 8, 8, 3), np.float32)
COORDS = np.ones((2, 5, 2), np.float32)


@pytest.fixture
def as_on_accelerators(monkeypatch):
    monkeypatch.setattr(xla, "_layout", lambda plan, orders: (0, False))


def gathers(platform):
    def cubic(images, coords):
        return interp.sample(images, coords, 3, prefilter=False, backend="xla")

    traced = jax.jit(cubic).trace(IMAGES, COORDS)
    lowered = traced.lower(lowering_platforms=(platform,))
    return len(re.findall(r'"stablehlo.gather"\(', lowered.as_text()))


@pytest.mark.parametrize(("platform", "count"), [("cpu", 16), ("cuda", 1), ("tpu", 1)])
def test_only_a_cpu_gets_a_gather_for_each_tap(platform, count):
    assert gathers(platform) == count


def test_the_fixture_gives_a_cpu_the_other_form(as_on_accelerators):
    assert gathers("cpu") == 1


@pytest.mark.usefixtures("native", "as_on_accelerators", "x64")
@pytest.mark.parametrize(
    ("seed", "derive"),
    [(seed, test_kernel.with_gradients) for seed in range(6)]
    + [(seed, test_kernel.with_second_derivatives) for seed in (8, 10)],
)
def test_it_agrees_with_the_kernel(seed, derive):
    rng = np.random.default_rng([seed, 3])
    function, images, coords = test_kernel.seeded_case(rng, seed)
    images = test_kernel.sprinkled(rng, images) if seed % 4 < 2 else images
    test_kernel.assert_backends_agree(function, images, coords, derive=derive)
