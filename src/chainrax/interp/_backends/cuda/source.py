"""The source of one kernel, and the grid of threads that runs it."""

import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from chainrax.interp._backends.cuda.tables import Literal, tables
from chainrax.interp._core.filters import axis_filter
from chainrax.interp._core.plan import Axis
from chainrax.interp._core.task import Operands, Task

_FOLDER = Path(__file__).parents[2] / "kernel/cuda"
_TYPES = {"float32": "float", "float64": "double"}
_RESULTS = ("gathered", "sums", "slopes")
_WARP, _THREADS, _WIDEST_WORD = 32, 256, 16
# Arithmetic on 64 bits costs a GPU several steps. Spare threads count past the end.
_MAX_SHORT_INDEX = 2**30
_FILTER_RUN, _SPOIL_RUN = 8, 256


class Kernel(NamedTuple):
    """All but `source` are attributes for kernel/cuda/launch.cc.

    Attributes:
        source: Defines `run`, which takes the images' count, the pass, and arrays.
        parameters: The place of each of those among the operands and the results, or -1
            for a null pointer.
        items_per_image: One count for each pass, which is a launch of its own.
        items_per_group: The items of all images are taken in groups of so many.
        blocks_per_group: How many blocks of threads a group gets.
        clears: Whether the first result must start as zeros.
        threads: Those of one block.
    """

    source: str
    parameters: tuple[int, ...]
    items_per_image: tuple[int, ...]
    items_per_group: int
    blocks_per_group: int
    clears: bool
    threads: int = _THREADS


@functools.cache
def _files(*names: str) -> str:
    return "".join((_FOLDER / f"{name}.cuh").read_text() for name in names)


def _literal(x: Literal) -> str:
    if isinstance(x, np.ndarray | np.generic):
        return _literal(x.tolist())
    if isinstance(x, str):
        return x
    if isinstance(x, Sequence):
        return "{" + ", ".join(map(_literal, x)) + "}"
    return repr(x).lower()


def _constants(kind: str, **numbers: int) -> str:
    return "".join(
        f"constexpr {kind} {k} = {_literal(x)};\n" for k, x in numbers.items()
    )


def _table(declaration: str, content: Literal) -> str:
    return f"TABLE {declaration} = {_literal(content)};\n"


def _opening(dtype: DTypeLike, counts: Iterable[int]) -> str:
    """How a source starts, if no index goes far beyond the largest of `counts`."""
    index = "int" if max(counts) < _MAX_SHORT_INDEX else "long long"
    return (
        f"using Real = {_TYPES[np.dtype(dtype).name]};\nusing Index = {index};\n"
        + _constants("int", kThreads=_THREADS)
        + _files("device")
    )


def _image_of(name: str, own: Sequence[int], lead: Sequence[int]) -> str:
    """Where an operand keeps an image. Its batch axes of length 1 serve all images."""
    terms = [
        f"image / {math.prod(lead[k + 1 :])} % {length} * {math.prod(own[k + 1 :])}"
        for k, length in enumerate(own)
        if length > 1
    ]
    index = "image" if tuple(own) == tuple(lead) else " + ".join(terms) or "0"
    return f"DEVICE Index {name.title()}Of(Index image) {{ return {index}; }}\n"


def _pack_and_lanes(channels: int, itemsize: int, adds: bool) -> tuple[int, int]:
    """The channels that a thread takes at once, and the threads that share a point."""
    pack = math.gcd(channels, _WIDEST_WORD // itemsize)
    packs = channels // pack
    # The cache joins one thread's few reads, but only a warp's adds are joined.
    if packs <= 3 and not adds:
        return channels, 1
    lanes = min(packs, _WARP)
    if lanes > 8 and _WARP % lanes:  # Many threads of each warp would have no point.
        lanes = max((8, 16, 32), key=lambda n: packs / math.ceil(packs / n) / n)
    return pack, lanes


def _looped_axes(axes: Sequence[Axis], repeats: bool) -> int:
    """How many leading axes get loops, while the taps of the others are unrolled."""
    windows = [math.prod(axis.width for axis in axes[k:]) for k in range(len(axes))]
    if repeats:
        # The compiler would hoist each unrolled tap's weights out of the loop over the
        # channels, and run out of registers for them.
        return sum(taps > 6 for taps in windows)
    return 0 if windows[0] <= 64 else sum(taps > 16 for taps in windows)


def _row_length(points: Sequence[int], per_warp: int) -> int:
    """Warps on neighbouring rows of a grid of points share what they read."""
    fits = len(points) > 1 and -points[-1] % per_warp <= points[-1] / 8
    return points[-1] if fits else per_warp


def sampler(operands: Operands, task: Task) -> Kernel:
    """A gather or a scatter. Only the shapes and dtypes of `operands` are read."""
    plan, batch, orders, probes = task
    shapes, given, axes = operands.result_shapes(task), operands.given(), plan.all_axes
    lead, points = shapes[0][:batch], operands.coords.shape[batch:-1]
    channels, gathers = operands.channels, operands.values is None
    adds = bool(orders) and not gathers
    pack, lanes = _pack_and_lanes(channels, np.dtype(operands.dtype).itemsize, adds)
    per_warp, warps = _WARP // lanes, _THREADS // _WARP
    row = _row_length(points, per_warp)

    vanishes = list(map(plan.vanishes, (*orders, *probes)))
    terms = [plan.value_order if plan.vanishes(a) else a for a in (*orders, *probes)]
    found = tables(plan, terms, channels, operands.coords.dtype)
    counts = [*map(math.prod, shapes), *(x.size for x in given.values())]
    source = [
        _opening(operands.dtype, [*counts, math.prod(lead + points) * warps]),
        f"using Coord = {_TYPES[operands.coords.dtype.name]};\n",
        _constants(
            "int",
            kRank=len(axes),
            kLooped=_looped_axes(axes, repeats=channels > pack * lanes),
            kChannels=channels,
            kImageSize=channels * math.prod(axis.size for axis in axes),
            kOrders=len(orders),
            kProbes=len(probes),
            kPack=pack,
            kLanes=lanes,
        ),
        _constants(
            "bool",
            kGathers=gathers,
            kHasWeights="weights" in given,
            kHasFill="fill" in given,
        ),
        _constants("Index", kPoints=math.prod(points), kRow=row),
        _files("axis"),
        _table("Axis kAxes[]", found.axes),
        _table("Edge kEdges[]", found.edges),
        _table(
            "Real kPolynomials[][kMaxWidth][kMaxWidth][kMaxWidth]", found.polynomials
        ),
        _table("int kDerivatives[][kRank]", terms),
        _table("bool kVanishes[]", vanishes),
        *(
            _image_of(name, given[name].shape[:batch] if name in given else lead, lead)
            for name in Operands._fields
        ),
        _files("window", "sampler"),
    ]
    results = zip(_RESULTS, (gathers, adds, bool(probes)), strict=True)
    present = [*given, *(name for name, is_made in results if is_made)]
    return Kernel(
        "".join(source),
        tuple(
            present.index(name) if name in present else -1
            for name in (*Operands._fields, *_RESULTS)
        ),
        items_per_image=(math.prod(points),),
        items_per_group=row * warps,
        blocks_per_group=-(-row // per_warp),
        clears=adds,
    )


def prefilter(
    data: jax.Array, *, axis: Axis, dim: int, batch: int, transposed: bool
) -> Kernel:
    """Filters along the negative axis `dim`, and gives marks and coefficients."""
    own = axis_filter(axis, data.dtype, transposed)
    lines, inner = math.prod(data.shape[batch:dim]), math.prod(data.shape[dim + 1 :])
    # Neighbouring threads must read neighbouring numbers, which forbids a run along
    # the last axis of an image with few channels.
    run = _FILTER_RUN if inner >= 8 else 1
    (ends, modes), reach = own.read.shape, min(len(own.kernel), axis.size)
    source = [
        _opening(data.dtype, [data.size]),
        _constants("Index", kLines=lines, kSize=axis.size, kInner=inner),
        _constants("int", kRun=run, kSpoilRun=_SPOIL_RUN),
        _constants("int", kReach=reach, kEnds=ends, kModes=modes),
        _table("Real kKernel[]", own.kernel.astype(data.dtype)),
        _table("Real kRead[][kModes]", own.read.astype(data.dtype)),
        _table("Real kWrite[][kModes]", own.write.astype(data.dtype)),
        _files("prefilter"),
    ]
    runs = tuple(lines * -(-axis.size // n) * inner for n in (run, _SPOIL_RUN))
    return Kernel("".join(source), (0, 1, 2), runs, _THREADS, 1, clears=True)
