"""What the benchmarks share: options, fair timing, and the three kinds of output."""

import argparse
import dataclasses
import importlib.util
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

CALLS_IN_FLIGHT = 20


@dataclasses.dataclass
class Contender:
    """One way to do a job. `run` starts it, and `wait` blocks on its result."""

    run: Callable[[], Any]
    compile_s: float | None = None
    scratch_mb: float | None = None
    wait: Callable[[Any], Any] = jax.block_until_ready


def parse(
    description: str | None, *switches: tuple[str, str], device: str = "cpu"
) -> argparse.Namespace:
    """Read the options, and make the chosen device JAX's default.

    `switches` are a script's own, each as a flag and its help.
    """
    parser = argparse.ArgumentParser(description=description)
    for flag, text in switches:
        parser.add_argument(flag, action="store_true", help=text)
    parser.add_argument("--device", choices=["cpu", "gpu"], default=device)
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument(
        "-k", default="", help="run only the cases with this in their name"
    )
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    # PyTorch shares the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        chosen = jax.devices(options.device)[0]
    except RuntimeError:
        parser.error("JAX finds no GPU. Install chainrax[cuda], or use --device cpu.")
    jax.config.update("jax_default_device", chosen)
    if options.device == "gpu":  # No TF32 here, nor in `load_torch`.
        jax.config.update("jax_default_matmul_precision", "highest")
    return options


def load_torch(device: str) -> tuple[Any, str]:
    """PyTorch, if it is installed for this device, and its name for the device."""
    try:
        import torch
    except ImportError:
        torch = None  # type: ignore[assignment]
    if torch is None or (device == "gpu" and not torch.cuda.is_available()):
        print(f"PyTorch is not installed for the {device}, so it is left out.")
        return None, device
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return torch, "cuda" if device == "gpu" else "cpu"


def in_torch(torch: Any, device: str, run: Callable[[], Any]) -> Contender:
    """A job of PyTorch's, which on a card returns before its work is done."""
    return Contender(run, wait=lambda _: getattr(torch, device).synchronize())


def compiled(function: Callable[..., Any], *args: Any) -> Contender:
    """Compile a JAX function, and note what that took and the scratch it needs."""
    args = jax.device_put(args)
    start = time.perf_counter()
    program = jax.jit(function).lower(*args).compile()
    seconds = time.perf_counter() - start
    memory = program.memory_analysis()
    return Contender(
        lambda: program(*args),
        seconds,
        memory.temp_size_in_bytes / 1e6 if memory else None,
    )


def relative_error(actual: Any, expected: Any) -> float:
    """The distance between two arrays or tensors, over the second one's norm."""
    a, b = (
        np.asarray(x.cpu() if hasattr(x, "cpu") else x, float)
        for x in (actual, expected)
    )
    return float(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1))


def confirm(label: str, actual: Any, expected: Any, rtol: float = 1e-3) -> None:
    """Stop if a contender's result is wrong."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        error = relative_error(a, b)
        if not error <= rtol:
            raise SystemExit(f"{label}: the result is off by {error:.2g}.")


def _warm(contender: Contender) -> None:
    until = time.perf_counter() + 0.05
    while time.perf_counter() < until:
        contender.wait(contender.run())


def measure(
    case: str, contenders: Mapping[str, Contender], repeats: int, calls: int = 0
) -> list[dict[str, Any]]:
    """Median times of a call, taken in turns. Ratios are to the first contender.

    Each timing starts `calls` of them before it waits. The default is one on a CPU,
    and on a card enough that launching one overlaps with running another.
    """
    on_cpu = jax.config.jax_default_device.platform == "cpu"
    calls = calls or (1 if on_cpu else CALLS_IN_FLIGHT)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            # The last contender's threads spin for a while before they sleep.
            _warm(contender)
            start = time.perf_counter()
            for _ in range(calls - 1):
                contender.run()
            contender.wait(contender.run())
            times[name].append((time.perf_counter() - start) / calls)
    medians = {name: statistics.median(values) for name, values in times.items()}
    first = next(iter(medians.values()))
    return [
        {
            "case": case,
            "contender": name,
            "ms": 1e3 * medians[name],
            "ratio": medians[name] / first,
            "compile_s": contender.compile_s,
            "scratch_mb": contender.scratch_mb,
        }
        for name, contender in contenders.items()
    ]


def _hardware(device: str) -> str:
    if device == "gpu":
        return str(jax.devices("gpu")[0].device_kind)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if "model name" in line]
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores"


def _text(value: Any) -> str:
    if not isinstance(value, float):
        return str(value or "")
    return f"{value:.3g}" if value < 999 else f"{value:.0f}"


def _plot(rows: Sequence[dict[str, Any]], title: str, path: Path) -> None:
    """Bars of ratios from zero, so that twice the length is twice the time."""
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(row["case"] for row in rows))
    names = list(dict.fromkeys(row["contender"] for row in rows))
    places = [i + cases.index(row["case"]) / 2 for i, row in enumerate(rows)]
    figure = Figure(figsize=(10, 1.2 + 0.22 * places[-1]), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        places,
        [row["ratio"] for row in rows],
        color=[f"C{names.index(row['contender'])}" for row in rows],
        tick_label=[f"{row['case']}: {row['contender']}" for row in rows],
    )
    axes.bar_label(bars, [f"{_text(row['ms'])} ms" for row in rows], padding=3)
    axes.margins(x=0.15)
    axes.set(
        xlabel="median time, as a ratio to the first in its case",
        title=title,
        ylim=(places[-1] + 1, -1),
    )
    figure.savefig(path)


def show(title: str, rows: Sequence[dict[str, Any]]) -> None:
    """Print rows as a table."""
    table = Table(*rows[0], title=title)
    for row in rows:
        table.add_row(*map(_text, row.values()))
    Console(markup=False, width=max(Console().width, 110)).print(table)


def report(
    name: str,
    options: argparse.Namespace,
    rows: Sequence[dict[str, Any]],
    summary: Mapping[str, Any] | None = None,
    **tables: Sequence[dict[str, Any]],
) -> None:
    """Print the times and any other tables, and write them as JSON and as a plot."""
    if not rows and not any(tables.values()):
        raise SystemExit(f"No case has {options.k!r} in its name.")

    about = f"{_hardware(options.device)}, JAX {jax.__version__}"
    for title, table in {**tables, f"{name} ({about})": rows}.items():
        if table:
            show(title, table)
    for key, value in (summary or {}).items():
        print(f"{key}: {_text(value)}")

    options.out.mkdir(parents=True, exist_ok=True)
    content = {"about": about, "rows": rows, "summary": summary, **tables}
    (options.out / f"{name}.json").write_text(json.dumps(content, indent=1))
    # A machine with a card may have no Matplotlib, and no network to fetch it.
    if rows and importlib.util.find_spec("matplotlib"):
        _plot(rows, about, options.out / f"{name}.png")
