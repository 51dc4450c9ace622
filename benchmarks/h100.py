"""Compile for an NVIDIA H100 without one. `make h100` installs the compiler.

It compiles every public operation with its first and second derivatives, or reports the
sampler's operations and scratch memory on both back ends. Nothing runs, so it says
nothing of results or speed.
"""

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

from benchmarks import harness
from chainrax import interp
from tests.operations import IMAGES, OPERATIONS, derivatives

Row = dict[str, Any]
SHAPES = [(16, 224, 224, 3), (2, 64, 64, 64, 1)]
# From NVIDIA's figures for the H100 SXM5.
CARD = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84929347584
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


# With no card to tune on, Triton's tiling of a product can fail on JAX 0.10.2.
OPTIONS = {"xla_gpu_enable_triton_gemm": False}
# Enough to show that a program compiles, and quicker.
HASTILY = {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}


@functools.cache
def cards(count: int = 1) -> jax.sharding.Sharding:
    """Described cards, among which an array's first axis is divided."""
    described = topologies.get_topology_desc(
        "h100", "cuda", target_config=CARD, topology=f"1x1x{count}"
    )
    if count == 1:
        return jax.sharding.SingleDeviceSharding(described.devices[0])
    mesh = jax.sharding.Mesh(described.devices, "batch")
    return jax.NamedSharding(mesh, jax.P("batch"))


def compiled(
    function: Callable[..., Any],
    *shapes: tuple[int, ...],
    dtype: str = "float32",
    count: int = 1,
    hastily: bool = False,
) -> jax.stages.Compiled:
    args = [jax.ShapeDtypeStruct(x, dtype, sharding=cards(count)) for x in shapes]
    return (
        jax.jit(function)
        .lower(*args)
        .compile(OPTIONS | HASTILY if hastily else OPTIONS)
    )


def cost(program: jax.stages.Compiled) -> dict[str, Any]:
    entry = program.as_text().partition("\nENTRY")[2]
    return {
        "operations": len(
            re.findall(r" (?:fusion|custom-call|while|scatter)\(", entry)
        ),
        "scratch_mb": program.memory_analysis().temp_size_in_bytes / 1e6,
    }


def sampler_costs(shape: tuple[int, ...], degree: int, backend: str) -> list[Row]:
    sample = functools.partial(
        interp.sample, degree=degree, prefilter=False, backend=backend
    )
    points = (*shape[:-1], len(shape) - 2)

    def gradients(images: Any, coords: Any, cotangent: Any) -> Any:
        y, pullback = jax.vjp(sample, images, coords)
        return y, *pullback(cotangent)

    def product(images: Any, coords: Any, direction: Any) -> Any:
        gradient = jax.grad(lambda coords: (sample(images, coords) ** 2).sum())
        return jax.jvp(gradient, (coords,), (direction,))[1]

    programs = {
        "value and gradients": compiled(gradients, shape, points, shape),
        "Hessian-vector product": compiled(product, shape, points, points),
    }
    return [{"job": job, "backend": backend, **cost(p)} for job, p in programs.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the cases with this in their name")
    parser.add_argument("--costs", action="store_true", help="report on the sampler")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    samplings = {
        f"{'x'.join(map(str, shape))}, degree {degree}": (shape, degree)
        for shape in SHAPES
        for degree in (1, 3)
    }
    names = [x for x in (samplings if options.costs else OPERATIONS) if options.k in x]
    if not names:
        parser.error(f"no case has {options.k!r} in its name")
    if options.costs:
        rows = [
            {"case": name, **row}
            for name in names
            for backend in ("xla", "native")
            for row in sampler_costs(*samplings[name], backend)
        ]
    else:
        # In one program, XLA compiles only once the kernels that operations share.
        # `-k` finds the operation behind an error.
        program = compiled(
            lambda x: [derivatives(OPERATIONS[name])(x) for name in names],
            IMAGES.shape,
            hastily=True,
        )
        rows = [{"case": f"{len(names)} public operations", **cost(program)}]
    harness.show(f"compiled for an H100 by JAX {jax.__version__}", rows)


if __name__ == "__main__":
    main()
