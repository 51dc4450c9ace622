"""All that a GPU has to show, from a checkout: right results, then speed.

It holds every public operation, and both of the sampler's back ends, to the CPU's
results in float64, and repeats the checker's verdicts. Then it times the sampler beside
PyTorch, cuDNN, CuPy and the memory floor, and a training step. It ends with a few lines
for a report. The exit status is 1 if anything is wrong or fails.
"""

import functools
import importlib.util
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import chainrax as cr
from benchmarks import harness, sampler, training
from chainrax import interp
from chainrax.interp._backends.cuda import launcher
from tests.check import gradient_cases, model_cases
from tests.interp.cuda import cases as samplings
from tests.operations import IMAGES, OPERATIONS, derivatives

Row = dict[str, Any]
Shape = tuple[int, ...]
Makers = dict[str, Callable[[], harness.Contender]]

# Float32 has seven digits, and a second derivative loses up to three. TF32 has three.
TOLERANCE = 2e-4
# In this order, because a fault in a CUDA kernel would end all later work on the card.
BACKENDS = ("xla", "native")
FLOOR = "memory floor"
# On smaller arrays than these, a card's time goes into launches.
SHAPES = [
    (16384, 28, 28, 1),
    (256, 224, 224, 3),
    (2, 2160, 3840, 4),
    (64, 128, 128, 32),
    (32, 64, 64, 256),
    (2, 160, 192, 224, 1),
    (1, 160, 192, 224, 3),
    (4, 64, 64, 64, 16),
]
# CuPy takes one channel of one image at a time.
SINGLE_IMAGES = [(4096, 4096), (256, 256, 256)]


def verdict_on(is_right: bool) -> Row:
    return {"result": "right" if is_right else "WRONG"}


def agreement(name: str) -> Row:
    function = jax.jit(derivatives(OPERATIONS[name]))
    results = function(IMAGES)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = function(np.float64(IMAGES))
    errors = list(map(harness.relative_error, results, expected))
    columns = zip(["value", "gradient", "Hessian product"], errors, strict=True)
    is_right = all(error <= TOLERANCE for error in errors)
    return {"case": name, **dict(columns), **verdict_on(is_right)}


def sampling(backend: str, seed: int) -> Row:
    error = samplings.error(samplings.random_case(seed), backend)
    is_right = error < samplings.TOLERANCE
    return {
        "case": f"{backend}, seed {seed}",
        "epsilons": error,
        **verdict_on(is_right),
    }


def verdict(case: gradient_cases.Case) -> Row:
    # As users run it: on a card, the default rounds products to TF32.
    with jax.enable_x64(case.x64), jax.default_matmul_precision(None):
        found = cr.check_rrule(case.fn, *case.make_args()).status
    expected = "pass" if case.correct else "fail"
    row = {"case": case.name, "expected": expected, "found": found}
    return row | verdict_on(found == expected)


def attempt(
    errors: list[Row], name: str, job: Callable[..., Any], *args: Any
) -> list[Any]:
    """The result, or none. Time on a card is scarce, so a failure ends nothing."""
    try:
        return [job(*args)]
    except (Exception, SystemExit) as error:
        errors.append({"case": name, "error": repr(error)[:500]})
        return []


def warp(shape: Shape) -> list[np.ndarray]:
    """As `sampler.make_inputs`, for aligned corners, and with no point near a knot.

    There rounding would decide between two slopes.
    """
    images, _, coords, cotangent = sampler.make_inputs(shape)
    coords = (np.floor(8 * coords) + 0.5) / 8
    grid = np.float32(2 * coords / (np.array(shape[1:-1]) - 1) - 1)[..., ::-1].copy()
    return [images, grid, coords, cotangent]


def in_float64(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return function(*map(np.float64, arrays))


def confirmed(
    make: Callable[[], harness.Contender], expected: Any
) -> harness.Contender:
    """A contender whose results end as `expected` does, along their first axis."""
    contender = make()
    pairs = zip(*map(jax.tree.leaves, (contender.run(), expected)), strict=True)
    for found, wanted in pairs:
        found = found[-len(wanted) :]
        harness.confirm(
            "float64", found.get() if hasattr(found, "get") else found, wanted
        )
    return contender


def with_gradients(shape: Shape, mode: str, torch: Any, device: str) -> Makers:
    """The value and both gradients of `grid_sample`."""
    images, grid, _, cotangent = warp(shape)
    arrays = images, grid, cotangent

    def ours(backend: str, *arrays: np.ndarray) -> harness.Contender:
        options = {"mode": mode, "align_corners": True, "channels_first": False}
        function = functools.partial(interp.grid_sample, backend=backend, **options)
        return sampler.with_gradients(function, *arrays)

    def theirs(with_cudnn: bool, channels_last: bool) -> harness.Contender:
        plain = sampler.torch_contender(
            torch, device, mode, channels_last, *arrays, align_corners=True
        )

        def run() -> Any:
            with torch.backends.cudnn.flags(enabled=with_cudnn):
                return plain.run()

        return harness.Contender(run, wait=plain.wait)

    makers = {name: functools.partial(ours, name, *arrays) for name in BACKENDS}
    # PyTorch hands this one case to cuDNN, unless that is turned off.
    has_cudnn = (device, mode, len(shape)) == ("cuda", "bilinear", 4)
    for peer in ["PyTorch", "cuDNN"][: 1 + has_cudnn] if torch else []:
        for last in (False, True):
            name = peer + ", channels last" * last
            makers[name] = functools.partial(theirs, peer == "cuDNN", last)
    expected = in_float64(lambda *a: ours("auto", *a).run(), *(x[-1:] for x in arrays))
    return {
        **{k: functools.partial(confirmed, x, expected) for k, x in makers.items()},
        # It reads and writes the same arrays, and does next to nothing with them.
        FLOOR: lambda: harness.compiled(lambda *xs: [2 * x for x in xs], *arrays),
    }


def prefiltered(sizes: Shape, device: str) -> Makers:
    """The value of a cubic spline. On a CPU, SciPy stands in for CuPy."""
    images, _, coords, _ = warp((1, *sizes, 1))
    arrays = images[0, ..., 0], np.moveaxis(coords[0], -1, 0).copy()
    options = {"order": 3, "mode": "mirror"}

    def ours(backend: str, *arrays: np.ndarray) -> harness.Contender:
        function = functools.partial(interp.map_coordinates, backend=backend, **options)
        return harness.compiled(function, *arrays)

    def theirs() -> harness.Contender:
        names = ("cupy", "cupyx.scipy") if device == "gpu" else ("numpy", "scipy")
        xp, ndimage = map(importlib.import_module, (names[0], f"{names[1]}.ndimage"))
        own = list(map(xp.asarray, arrays))
        return harness.Contender(
            lambda: ndimage.map_coordinates(*own, **options),
            wait=(lambda _: xp.cuda.Device().synchronize()) if device == "gpu" else id,
        )

    makers = {name: functools.partial(ours, name, *arrays) for name in BACKENDS}
    if device == "cpu" or importlib.util.find_spec("cupy"):
        makers["CuPy" if device == "gpu" else "SciPy"] = theirs
    expected = in_float64(lambda *a: ours("auto", *a).run(), *arrays)
    return {
        **{k: functools.partial(confirmed, x, expected) for k, x in makers.items()},
        FLOOR: lambda: harness.compiled(lambda x, at: x + at.sum(0), *arrays),
    }


def ratios(times: Sequence[Row]) -> dict[str, str]:
    """Each back end beside the quickest of some peers, in the cases that have both."""
    cases: dict[str, dict[str, float]] = {}
    for row in times:
        cases.setdefault(row["case"], {})[row["contender"]] = row["ms"]
    comparisons = {
        "the better of PyTorch and cuDNN": ("", ("PyTorch", "cuDNN")),
        "CuPy": ("", ("CuPy",)),
        f"the {FLOOR}, bilinear": ("bilinear", (FLOOR,)),
    }
    lines = {}
    for title, (word, peers) in comparisons.items():
        for backend in BACKENDS:
            found = [
                ms[backend] / min(theirs)
                for case, ms in cases.items()
                if word in case and backend in ms
                if (theirs := [x for name, x in ms.items() if name.startswith(peers)])
            ]
            if found:
                lines[f"time of {backend} over that of {title}"] = (
                    f"geometric mean {statistics.geometric_mean(found):.2f}, "
                    f"most {max(found):.2f}, on {len(found)} rows"
                )
    return lines


def summary(
    tables: Mapping[str, Sequence[Row]], times: Sequence[Row], torch: Any
) -> dict[str, str]:
    rows = [row for table in tables.values() for row in table]
    wrong = [row["case"] for row in rows if row.get("result") != "right"]
    device = jax.config.jax_default_device
    runtime = " ".join(device.client.platform_version.split())
    versions = f"chainrax {cr.__version__}, JAX {jax.__version__}"
    return {
        "device": f"{device.device_kind} ({runtime})",
        "versions": f"{versions}, PyTorch {torch.__version__ if torch else 'absent'}",
        'backend="native" on GPUs': launcher.status(),
        "right": f"{len(rows) - len(wrong)} of {len(rows)} checks",
        "wrong or failed": "; ".join(wrong) or "none",
        **ratios(times),
    }


def main() -> None:
    small = ("--small", "use tiny sizes and few cases, to try this command")
    options = harness.parse(__doc__, small, device="gpu")
    torch, device = harness.load_torch(options.device)
    errors: list[Row] = []
    attempted = functools.partial(attempt, errors)

    results, verdicts, sampled, times = [], [], [], []
    for name in list(OPERATIONS)[:: 16 if options.small else 1]:
        results += attempted(name, agreement, name)
    cases = [*gradient_cases.CASES, *model_cases.CASES[::5]]
    for case in cases[:: 16 if options.small else 1]:
        verdicts += attempted(case.name, verdict, case)
    for backend in BACKENDS:
        for seed in range(1 if options.small else 30):
            sampled += attempted(f"{backend}, seed {seed}", sampling, backend, seed)

    def timed(case: str, makers: Callable[..., Makers], *args: Any) -> list[Row]:
        contenders = {
            name: contender
            for name, make in makers(*args).items()
            for contender in attempted(f"{case}, {name}", make)
        }
        return harness.measure(case, contenders, options.repeats)

    def training_step(case: str, batch: int) -> list[Row]:
        contenders = training.transformer(options.device, batch)
        return harness.measure(case, contenders, options.repeats)

    jobs: dict[str, tuple[Any, ...]] = {}
    for shape in [(2, 8, 9, 3), (1, 5, 5, 6, 1)] if options.small else SHAPES:
        for mode in ["bilinear", "bicubic"][: 6 - len(shape)]:
            name = f"{'x'.join(map(str, shape))}, {mode}, value and gradients"
            jobs[name] = timed, with_gradients, shape, mode, torch, device
    for sizes in [(8, 9)] if options.small else SINGLE_IMAGES:
        name = f"{'x'.join(map(str, sizes))}, cubic with prefilter, value"
        jobs[name] = timed, prefiltered, sizes, options.device
    batch = 4 if options.small else 1000
    jobs[f"transformer step, batch {batch}"] = training_step, batch
    for name, (job, *args) in jobs.items():
        if options.k in name:
            times += [row for rows in attempted(name, job, name, *args) for row in rows]
        if device == "cuda":  # JAX cannot use the memory that PyTorch keeps.
            attempted(name, torch.cuda.empty_cache)

    tables = {
        "errors against float64": results,
        "verdicts": verdicts,
        "random samplings against float64": sampled,
        "errors": errors,
    }
    lines = summary(tables, times, torch)
    harness.report("gpu", options, times, lines, **tables)
    raise SystemExit(lines["wrong or failed"] != "none")


if __name__ == "__main__":
    main()
