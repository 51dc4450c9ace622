"""All that a GPU has to show, from a checkout: right results, then speed.

It holds every public operation and its derivatives to the CPU's in float64, repeats the
checker's verdicts, and times the sampler and a training step beside PyTorch. The exit
status is 1 if a result or a verdict is wrong.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import chainrax as cr
from benchmarks import harness, sampler, training
from chainrax import interp
from tests.check import gradient_cases, model_cases
from tests.operations import IMAGES, OPERATIONS, derivatives

# Float32 has seven digits, and a second derivative loses up to three. TF32 has three.
TOLERANCE = 2e-4
SMALL_SHAPES = [(2, 8, 8, 3), (1, 5, 5, 5, 1)]
Row = dict[str, Any]


def agreement(name: str) -> Row:
    function = jax.jit(derivatives(OPERATIONS[name]))
    results = function(IMAGES)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = function(np.float64(IMAGES))
    errors = list(map(harness.relative_error, results, expected))
    columns = zip(["value", "gradient", "Hessian product"], errors, strict=True)
    is_right = all(error <= TOLERANCE for error in errors)
    return {"case": name, **dict(columns), "result": "right" if is_right else "WRONG"}


def verdict(case: gradient_cases.Case) -> Row:
    # As users run it: on a card, the default rounds products to TF32.
    with jax.enable_x64(case.x64), jax.default_matmul_precision(None):
        found = cr.check_rrule(case.fn, *case.make_args()).status
    expected = "pass" if case.correct else "fail"
    return {
        "case": case.name,
        "expected": expected,
        "found": found,
        "result": "right" if found == expected else "WRONG",
    }


def attempt(name: str, make: Callable[[], list[Row]], errors: list[Row]) -> list[Row]:
    """Time on a card is scarce, so one failure does not end the run."""
    try:
        return make()
    except (Exception, SystemExit) as error:
        errors.append({"case": name, "error": repr(error)[:500]})
        return []


def samplers(
    shape: tuple[int, ...], degree: int, torch: Any, device: str
) -> dict[str, harness.Contender]:
    """The value and both gradients, by each sampler that has this degree and rank."""
    images, grid, coords, cotangent = sampler.make_inputs(shape)
    ours = functools.partial(interp.sample, degree=degree, prefilter=False)
    found = {"sample": sampler.with_gradients(ours, images, coords, cotangent)}
    sampler.confirm_in_float64("sample", ours, ours, images, coords, cotangent)
    if degree == 3 and len(shape) > 4:
        return found

    arrays, mode = (images, grid, cotangent), sampler.TORCH_MODES[degree]
    # On a card, PyTorch hands 2-D bilinear sampling with aligned corners to cuDNN.
    for aligned in (False, True) if (degree, len(shape)) == (1, 4) else (False,):
        suffix = ", aligned corners" * aligned
        like = functools.partial(interp.grid_sample, mode=mode, align_corners=aligned)
        found[f"grid_sample{suffix}"] = mine = sampler.with_gradients(like, *arrays)
        for last in (False, True) if torch else ():
            peer = "cuDNN" if aligned and device == "cuda" else "PyTorch"
            name = peer + suffix + ", channels last" * last
            found[name] = sampler.torch_contender(
                torch, device, mode, last, *arrays, align_corners=aligned
            )
            # A point within rounding of a knot has either of two slopes.
            rtol = 2e-2 if degree == 1 else 1e-3
            harness.confirm(name, found[name].run(), mine.run(), rtol)
    return found


def main() -> None:
    small = ("--small", "use tiny sizes and few cases, to try this command")
    options = harness.parse(__doc__, small, device="gpu")
    torch, device = harness.load_torch(options.device)
    names = list(OPERATIONS)[:: 8 if options.small else 1]
    cases = [*gradient_cases.CASES, *model_cases.CASES[::5]]
    jobs = {
        f"{'x'.join(map(str, shape))}, degree {degree}": functools.partial(
            samplers, shape, degree, torch, device
        )
        for shape in (SMALL_SHAPES if options.small else sampler.SHAPES)
        for degree in (1, 3)
    }
    batch = 4 if options.small else 1000
    jobs[f"transformer step, batch {batch}"] = functools.partial(
        training.transformer, options.device, batch
    )

    def timed(name: str) -> list[Row]:
        return harness.measure(name, jobs[name](), options.repeats)

    errors: list[Row] = []
    times, results, verdicts = [], [], []
    for name in names:
        results += attempt(name, lambda name=name: [agreement(name)], errors)
    for case in cases[:: 16 if options.small else 1]:
        verdicts += attempt(case.name, lambda case=case: [verdict(case)], errors)
    for name in jobs:
        if options.k in name:
            times += attempt(name, functools.partial(timed, name), errors)

    wrong = [row["case"] for row in results + verdicts if row["result"] != "right"]
    wrong += [row["case"] for row in errors]
    summary = {
        "PyTorch": torch.__version__ if torch else "absent",
        "wrong or failed": ", ".join(wrong) or "none",
    }
    tables = {"errors against float64": results, "verdicts": verdicts, "errors": errors}
    harness.report("gpu", options, times, summary, **tables)
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
