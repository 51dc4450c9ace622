"""Finding and registering kernel/cuda/launch.cc, and saying what it lacks."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax

from chainrax.interp._backends import loader
from chainrax.interp._backends.cuda import nvrtc

TARGET = "chainrax_cuda"
_FILE, _DRIVER = "libchainrax_cuda.so", "libcuda.so.1"


class _Opened(NamedTuple):
    library: ctypes.CDLL
    driver_obstacle: str


@functools.cache
def _open() -> _Opened:
    """Raises OSError, with the reason, if there is no launcher that suits jaxlib."""
    # One build makes both libraries, so the loader's check of versions holds for both.
    info, kernel = loader.backend_info(), loader._find()
    if info.name != "native" or kernel is None:
        raise OSError(info.reason)
    try:
        library = ctypes.CDLL(str(kernel.with_name(_FILE)))
    except OSError as error:
        raise OSError(
            f"the launcher could not be loaded ({error}); install chainrax again, on "
            "Linux"
        ) from None
    library.chainrax_cuda_open.restype = ctypes.c_char_p
    return _Opened(library, library.chainrax_cuda_open(_DRIVER.encode()).decode())


def obstacle() -> str:
    """Why no program can be compiled with the kernels, or "". That needs no card."""
    try:
        _open()
    except OSError as error:
        return str(error)
    return nvrtc.obstacle()


def card_obstacle(devices: Sequence[jax.Device]) -> str:
    """Why one kernel's machine code does not serve these devices, or ""."""
    kinds = {getattr(device, "compute_capability", "") for device in devices}
    # AMD's cards have a name there, such as "gfx942".
    if not kinds or not all(kind[:1].isdigit() for kind in kinds):
        return "JAX finds no NVIDIA GPU"
    if len(kinds) > 1:
        return (
            f"the cards differ in compute capability ({', '.join(sorted(kinds))}); "
            "choose among them with CUDA_VISIBLE_DEVICES"
        )
    return ""


@functools.cache
def register() -> None:
    """Only once JAX has started, or a refusal would stop its whole GPU back end."""
    stages = {
        stage: jax.ffi.pycapsule(_open().library[f"{TARGET}_{stage}"])
        for stage in ("initialize", "execute")
    }
    jax.ffi.register_ffi_target(TARGET, stages, platform="CUDA")
    jax.ffi.register_ffi_target_as_batch_partitionable(TARGET)


def status() -> str:
    """What `backend="native"` does on this machine's GPUs, for `chainrax info`."""
    reasons = [obstacle(), card_obstacle(jax.local_devices())]
    if _open.cache_info().currsize:
        reasons.insert(1, _open().driver_obstacle)
    if any(reasons):
        return f"cannot run: {'; '.join(filter(None, reasons))}"
    return f"compiles CUDA kernels with NVRTC {nvrtc.version()}"
