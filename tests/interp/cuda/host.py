"""Runs the launcher and the CUDA kernels' own source on the CPU.

Only NVRTC and the driver are replaced, by the C++ compiler and by mock_driver.cc.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import pytest

from chainrax.interp._backends.cuda import calls, launcher, source
from chainrax.interp._core import dispatch

HERE = Path(__file__).parent
ENTRY = """
extern "C" bool run_grid(unsigned blocks, unsigned threads, void** arguments) {
  return threads == kThreads && RunGrid(run, blocks, threads, arguments);
}
"""
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow,bounds-strict"


@functools.cache
def folder():
    return tempfile.TemporaryDirectory()


def build(text, *flags):
    """A shared library, with the sanitizers if `make sanitize` has loaded them."""
    if "asan" in os.environ.get("LD_PRELOAD", ""):
        flags += SANITIZERS, "-fno-sanitize-recover=all"
    else:  # Linking the standard libraries would take as long as compiling a kernel.
        flags += "-nodefaultlibs", "-fno-exceptions"
    handle, path = tempfile.mkstemp(".so", dir=folder().name)
    os.close(handle)
    command = [os.getenv("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", "-pipe"]
    subprocess.run(
        [*command, *flags, "-xc++", "-", "-o", path],
        input=text.encode(),
        env=os.environ | {"LD_PRELOAD": ""},
        check=True,
    )
    return Path(path)


@functools.cache
def machine_code(text):
    flags = "-include", HERE / "host.h", "-D__CUDA_ARCH__=900", "-Wl,-Bsymbolic"
    library = build(text + ENTRY, *flags).read_bytes()
    return len(library).to_bytes(8, sys.byteorder) + library


def open_driver(path):
    """What the launcher says of the driver at `path`, which it uses from now on."""
    return launcher._open().library.chainrax_cuda_open(os.fsencode(path)).decode()


class Driver:
    """The mock driver, whose integer variables are attributes."""

    def __init__(self):
        includes = "-I", source._FOLDER, "-I", jax.ffi.include_dir()
        self.path = build((HERE / "mock_driver.cc").read_text(), *includes)
        library = ctypes.CDLL(self.path)
        for name in ("loads", "launches", "misalignment"):
            setattr(self, name, ctypes.c_int.in_dll(library, name))
        for stage in ("initialize", "execute"):
            handler = launcher._open().library[f"{launcher.TARGET}_{stage}"]
            address = ctypes.cast(handler, ctypes.c_void_p).value
            ctypes.c_void_p.in_dll(library, stage).value = address
        handler = jax.ffi.pycapsule(library.as_on_a_gpu)
        jax.ffi.register_ffi_target(launcher.TARGET, handler, platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(launcher.TARGET)


driver = functools.cache(Driver)


@contextlib.contextmanager
def on_the_host():
    """Other back ends stay as they are, so that "auto" can be the reference."""
    choose = dispatch._choose

    def as_for_a_gpu(plan, platform, is_export):
        return choose(plan, "cuda" if plan.backend == "native" else platform, is_export)

    with (
        pytest.MonkeyPatch.context() as patch,
        jax.default_device(jax.devices("cpu")[0]),
    ):
        patch.setattr(dispatch, "_choose", as_for_a_gpu)
        patch.setattr(dispatch, "obstacle", lambda plan: "")
        patch.setattr(calls, "_machine_code", lambda _, text: machine_code(text))
        assert open_driver(driver().path) == ""
        try:
            yield driver()
        finally:
            open_driver(launcher._DRIVER)
            jax.clear_caches()
