"""Tests that need NVRTC and cuda.h, but no card. Only `make h100` names this file."""

import functools
import importlib
import os
import re
import subprocess

import jax
import numpy as np
import pytest

from benchmarks import h100
from chainrax import interp
from chainrax.interp import BSpline
from chainrax.interp._backends.cuda import launcher, nvrtc, source
from chainrax.interp._bspline import make_axis
from chainrax.interp._core.plan import Plan
from chainrax.interp._core.task import Operands, Task
from tests.operations import derivatives

DECLARATIONS = """
#include <cuda.h>
#include "driver.h"

// The launcher looks each up by this name, so cuda.h may not rename it.
#define TEXT(name) #name
#define CHECK(name) static_assert(sizeof(TEXT(name)) == sizeof(#name), #name);
CHAINRAX_DRIVER_FUNCTIONS(CHECK)
static_assert(sizeof(CUjit_option) == 4 && sizeof(CUlibraryOption) == 4);
"""


def compiler_errors(text, folder):
    header = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory
    command = [os.getenv("CXX", "c++"), "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    command += ["-I", header("cudart"), "-I", folder]
    return subprocess.run(command, input=text, text=True, capture_output=True).stderr


def test_the_launcher_declares_what_cuda_h_does(tmp_path):
    assert compiler_errors(DECLARATIONS, source._FOLDER) == ""
    text = (source._FOLDER / "driver.h").read_text()
    uses = "".join(f"auto {f}_ = &{f};" for f in re.findall(r"X\((cu\w+)\)", text))
    assert compiler_errors(f"#include <cuda.h>\n{uses}", tmp_path) == ""
    # And a wrong declaration would show.
    (tmp_path / "driver.h").write_text(text.replace("size_t count", "int count"))
    assert "cuMemsetD32Async" in compiler_errors(DECLARATIONS, tmp_path)


def sampler(job, rank, degree, channels, dtype, extrapolate="fill", size=64):
    axis = make_axis("test", BSpline(degree), size, extrapolate)
    plan, points = Plan((axis,) * rank, "native"), (4, 96, 128)
    value, slopes = (plan.value_order,), plan.next_orders(plan.value_order)
    curvatures = tuple(sorted({b for a in slopes for b in plan.next_orders(a)}))
    orders, probes, names = {
        "value": (value, (), "data fill"),
        "jvp": (slopes, (), "data weights"),
        "gradients": (value, slopes, "data values"),
        "transposed jvp": (slopes, (), "values weights"),
        "hessian": ((), curvatures, "data values"),
    }[job]
    shapes = {
        "coords": (*points, rank),
        "data": (4, *[size] * rank, channels),
        "values": (*points, channels),
        "weights": (*points, len(orders)),
        "fill": (4, channels),
    }
    names = ["coords", *names.split()]
    operands = Operands.named(
        names, [jax.ShapeDtypeStruct(shapes[n], dtype) for n in names]
    )
    return source.sampler(operands, Task(plan, 1, orders, probes))


def prefilter(shape, degree, dtype):
    axis = make_axis("test", BSpline(degree), shape[1], "fill")
    data = jax.ShapeDtypeStruct(shape, dtype)
    return source.prefilter(data, axis=axis, dim=-2, batch=1, transposed=False)


KERNELS = [
    (sampler, "value", 1, 0, 1, "float64", "periodic", 2**29),
    (sampler, "value", 2, 3, 3, "float32", "reflect"),
    (sampler, "gradients", 2, 1, 2, "float32", "flat"),
    (sampler, "gradients", 2, 3, 256, "float32"),
    (sampler, "gradients", 2, 5, 70, "float64"),
    (sampler, "gradients", 3, 3, 1, "float32"),
    (sampler, "gradients", 4, 3, 4, "float32", "fill", 16),
    (sampler, "jvp", 3, 2, 32, "float32"),
    (sampler, "transposed jvp", 2, 2, 3, "float32"),
    (sampler, "hessian", 3, 5, 1, "float64"),
    (prefilter, (4, 500, 3), 3, "float32"),
    (prefilter, (4, 500, 64), 5, "float64"),
]


@pytest.mark.parametrize("capability", ["8.0", "9.0"])
@pytest.mark.parametrize(
    "row", KERNELS, ids=lambda row: "-".join(map(str, (row[0].__name__, *row[1:])))
)
def test_a_kernel_stays_in_registers(row, capability):
    make, *options = row
    code, log = nvrtc.compile_for(capability, make(*options).source)
    assert code.startswith(b"\x7fELF")
    assert "warning" not in log
    in_memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert set(in_memory) == {"0"}, log


def test_a_card_that_nvrtc_does_not_know_is_named():
    with pytest.raises(RuntimeError, match=r'for sm_12\. Use backend="auto"'):
        nvrtc.compile_for("1.2", "")


def warp(x):
    return interp.sample(x, 3 + 2 * x, 3, backend="native")


def splat(x):
    return interp.splat(x, 3 + 2 * x[:1], (5, 7), backend="native")


@pytest.mark.parametrize(
    ("operation", "dtype", "count"), [(warp, "float32", 4), (splat, "float64", 1)]
)
def test_a_whole_program_compiles_for_h100s(operation, dtype, count):
    with jax.enable_x64(dtype == "float64"):
        program = h100.compiled(
            derivatives(operation), (8, 6, 6, 2), dtype=dtype, count=count
        )
    text = program.as_text()
    assert f'custom_call_target="{launcher.TARGET}"' in text
    assert not re.search(r" (gather|scatter|all-gather[-\w]*)\(", text)


def test_a_cubic_and_its_gradients_need_no_scratch():
    def gradients(images, coords, cotangent):
        sample = functools.partial(
            interp.sample, degree=3, prefilter=False, backend="native"
        )
        y, pullback = jax.vjp(sample, images, coords)
        return y, *pullback(cotangent)

    images, coords = (16, 224, 224, 3), (16, 224, 224, 2)
    assert (
        h100.cost(h100.compiled(gradients, images, coords, images))["scratch_mb"] < 0.01
    )


def test_a_program_for_no_card_is_refused():
    traced = jax.jit(warp).trace(np.ones((1, 6, 6, 2), np.float32))
    with pytest.raises(ValueError, match="JAX finds no NVIDIA GPU"):
        traced.lower(lowering_platforms=("cuda",))
