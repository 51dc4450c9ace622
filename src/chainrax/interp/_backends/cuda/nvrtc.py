"""NVIDIA's compiler for CUDA source, which `jax[cuda13]` installs as a library."""

import ctypes
import functools
import importlib
from pathlib import Path
from typing import NamedTuple


class Compiled(NamedTuple):
    """Machine code, and the assembler's account of its registers and spills."""

    code: bytes
    log: str


@functools.cache
def _library() -> ctypes.CDLL:
    # An import statement would be one more that the type checker cannot follow.
    found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc")
    path = Path(found.abs_path)
    # NVRTC 13.0 opens this by name, and does not look beside itself.
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(path))


def obstacle() -> str:
    """Why nothing can be compiled, or ""."""
    try:
        _library()
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        return f"NVRTC was not found ({cause}); install chainrax[cuda]"
    return ""


def version() -> str:
    """Such as "13.0"."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def _fetch(program: ctypes.c_void_p, part: str) -> bytes:
    size = ctypes.c_size_t()
    _check(f"nvrtcGet{part}Size", program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    _check(f"nvrtcGet{part}", program, content)
    return content.raw


def _check(function: str, *args: object) -> None:
    if status := _library()[function](*args):
        raise RuntimeError(f"NVRTC {version()}: {function} gave the error {status}.")


@functools.lru_cache(maxsize=256)
def compile_for(capability: str, source: str) -> Compiled:
    """Compile for the cards of one compute capability, such as "9.0".

    The result is machine code, since PTX fails on a driver that is older than NVRTC.
    """
    architecture = f"sm_{capability.replace('.', '')}"
    words = ["-std=c++17", "-default-device", f"-arch={architecture}", "-Xptxas=-v"]
    options = (ctypes.c_char_p * len(words))(*map(str.encode, words))
    library, program = _library(), ctypes.c_void_p()
    no_headers = 0, None, None
    _check(
        "nvrtcCreateProgram", ctypes.byref(program), source.encode(), None, *no_headers
    )
    try:
        has_failed = library.nvrtcCompileProgram(program, len(words), options)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if has_failed:
            raise RuntimeError(
                f'backend="native" cannot run on this GPU: NVRTC {version()} did not '
                f'compile the kernel for {architecture}. Use backend="auto".\n{log}'
            )
        return Compiled(_fetch(program, "CUBIN"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
