"""Gather, scatter and prefilter as calls of the launcher."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from chainrax.interp._backends import xla
from chainrax.interp._backends.cuda import launcher, nvrtc, source
from chainrax.interp._backends.custom_call import Attributes, Site, custom_call
from chainrax.interp._core.plan import Axis
from chainrax.interp._core.task import Operands, Task

_REPEATABLE = re.compile(
    r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)\b(?:=['\"]?(\w*))?"
)


def _must_be_repeatable() -> bool:
    """Whether XLA_FLAGS asks for the same bits on every run. JAX has no way to ask."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("-"):  # XLA takes it for the name of a file.
        flags = Path(flags).read_text()
    last_settings = dict(_REPEATABLE.findall(flags)).values()
    return any(setting.lower() not in ("false", "0") for setting in last_settings)


def _machine_code(devices: Sequence[jax.Device], text: str) -> bytes:
    if reason := launcher.obstacle() or launcher.card_obstacle(devices):
        raise ValueError(
            f'backend="native" cannot run on this GPU: {reason}. Use backend="auto".'
        )
    launcher.register()
    return nvrtc.compile_for(devices[0].compute_capability, text).code


def _launch(
    make: Callable[..., source.Kernel],
    operands: Sequence[jax.Array],
    shapes: Sequence[tuple[int, ...]],
    batch: int,
) -> list[jax.Array]:
    # The source waits for the lowering, which may broadcast the operands.
    def attributes(site: Site) -> Attributes:
        numbers = (kernel := make(*site.operands))._asdict()
        del numbers["source"], numbers["clears"]
        code = _machine_code(site.devices(), kernel.source)
        return {
            "code": np.frombuffer(code, np.uint8),
            "digest": hashlib.sha256(code).hexdigest(),
            "batch": np.int64(batch),
            "clears": kernel.clears,
            **{name: np.asarray(x, np.int64)[()] for name, x in numbers.items()},
        }

    return custom_call(launcher.TARGET, operands, shapes, batch, attributes)


def run(operands: Operands, task: Task) -> list[jax.Array]:
    """Gather or scatter."""
    reads_no_window = not task.orders and not task.probes
    # Atomic additions come in no fixed order.
    if reads_no_window or (operands.values is not None and _must_be_repeatable()):
        return xla.run(operands, task)
    given = operands.given()

    def make(*types: jax.Array) -> source.Kernel:
        return source.sampler(Operands.named(list(given), types), task)

    return _launch(make, list(given.values()), operands.result_shapes(task), task.batch)


def filter_axis(
    data: jax.Array, axis: Axis, dim: int, batch: int, transposed: bool
) -> jax.Array:
    """Filter `(*B, *spatial, C)` along its negative axis `dim`."""
    make = functools.partial(
        source.prefilter, axis=axis, dim=dim, batch=batch, transposed=transposed
    )
    one_for_each_line = (*data.shape[:dim], 1, *data.shape[dim + 1 :])
    return _launch(make, [data], [one_for_each_line, data.shape], batch)[1]
