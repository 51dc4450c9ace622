"""Finding and registering the compiled kernel, if one suits the running jaxlib."""

import ctypes
import dataclasses
import functools
import importlib.metadata
import os
import re
from pathlib import Path

import jax

VALUE, PULLBACK, PREFILTER = "chainrax_value", "chainrax_pullback", "chainrax_prefilter"
_FILE = "chainrax/interp/kernel/libchainrax.so"
# Between these versions of XLA's FFI, a jaxlib takes any kernel that is not newer.
# There we leave JAX unstarted, so that a program can still configure it.
_KNOWN_FFI = (0, 3), (0, 6)


@dataclasses.dataclass(frozen=True)
class BackendInfo:
    """Which back end `backend="auto"` uses on a CPU ("native" or "xla"), and why."""

    name: str
    reason: str


@functools.cache
def backend_info() -> BackendInfo:
    """Say whether the native kernel is in use on CPUs, and if not, why.

    Examples:
        >>> from chainrax.interp import backend_info
        >>> backend_info().name in ("native", "xla")
        True
    """
    path = _find()
    if path is None:
        return BackendInfo(
            "xla",
            "the kernel was not built; install chainrax again where GCC or Clang works",
        )
    try:
        library = ctypes.CDLL(str(path))
        built = library.chainrax_ffi_major(), library.chainrax_ffi_minor()
        running = _running_ffi_version()
        if built[0] != running[0] or built > running:
            return BackendInfo(
                "xla",
                f"the kernel was built for XLA's FFI {built}, but jaxlib has "
                f"{running}; install chainrax again",
            )
        if built < _KNOWN_FFI[0] or running > _KNOWN_FFI[1]:
            # jaxlib may refuse a kernel as too old. Before its CPU back end has started
            # that would stop the back end; afterwards it only raises below.
            jax.devices("cpu")
        for target in (VALUE, PULLBACK, PREFILTER):
            handler = jax.ffi.pycapsule(getattr(library, target))
            jax.ffi.register_ffi_target(target, handler, platform="cpu")
            jax.ffi.register_ffi_target_as_batch_partitionable(target)
        library.chainrax_isa.restype = ctypes.c_char_p
    except Exception as error:
        return BackendInfo(
            "xla", f"the kernel could not be loaded ({error}); install chainrax again"
        )
    return BackendInfo(
        "native", f"{path} is loaded, with {library.chainrax_isa().decode()} code"
    )


def _find() -> Path | None:
    if override := os.environ.get("CHAINRAX_KERNEL"):
        return Path(override)
    places = [Path(__file__).parents[3] / _FILE]
    # An editable install keeps what was built apart from the source.
    for distribution in importlib.metadata.distributions(name="chainrax"):
        places.append(Path(str(distribution.locate_file(_FILE))))
    return next(filter(Path.is_file, places), None)


def _running_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    pattern = r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)"
    return tuple(map(int, re.findall(pattern, header)))
