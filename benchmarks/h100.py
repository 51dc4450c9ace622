"""Compile for an NVIDIA H100 without one. `make h100` installs the compiler.

It compiles every public operation with its first and second derivatives, and reports
the sampler's launches, scratch memory and compile time. Nothing runs, so it says
nothing of results or speed.
"""

import argparse
import functools
import os
import re
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

from benchmarks import harness
from chainrax import interp
from tests.operations import IMAGES, OPERATIONS, derivatives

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


@functools.cache
def card() -> jax.sharding.Sharding:
    described = topologies.get_topology_desc(
        "h100", "cuda", target_config=CARD, topology="1x1x1"
    )
    return jax.sharding.SingleDeviceSharding(described.devices[0])


def cost(function: Callable[..., Any], *shapes: tuple[int, ...]) -> dict[str, Any]:
    """Compile for float32 arguments. The time is the CPU's, summed over threads."""
    args = [jax.ShapeDtypeStruct(shape, "float32", sharding=card()) for shape in shapes]
    start = time.process_time()
    program = jax.jit(function).lower(*args).compile()
    seconds = time.process_time() - start
    entry = program.as_text().partition("\nENTRY")[2]
    return {
        "launches": len(re.findall(r" (?:fusion|custom-call|while|scatter)\(", entry)),
        "scratch_mb": program.memory_analysis().temp_size_in_bytes / 1e6,
        "compile_s": seconds,
    }


def sampler_costs(shape: tuple[int, ...], degree: int) -> dict[str, dict[str, Any]]:
    sample = functools.partial(interp.sample, degree=degree, prefilter=False)
    points = (*shape[:-1], len(shape) - 2)

    def gradients(images: Any, coords: Any, cotangent: Any) -> Any:
        y, pullback = jax.vjp(sample, images, coords)
        return y, *pullback(cotangent)

    def product(images: Any, coords: Any, direction: Any) -> Any:
        gradient = jax.grad(lambda coords: (sample(images, coords) ** 2).sum())
        return jax.jvp(gradient, (coords,), (direction,))[1]

    return {
        "value and gradients": cost(gradients, shape, points, shape),
        "Hessian-vector product": cost(product, shape, points, points),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the cases with this in their name")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    # With no card to tune on, Triton's tiling of a product can fail on JAX 0.10.2.
    os.environ["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=false"

    rows = [
        {"case": name, **cost(derivatives(operation), IMAGES.shape)}
        for name, operation in OPERATIONS.items()
        if options.k in name
    ]
    for shape in SHAPES:
        for degree in (1, 3):
            if options.k in (case := f"{'x'.join(map(str, shape))}, degree {degree}"):
                found = sampler_costs(shape, degree).items()
                rows += [{"case": f"{case}, {job}", **costs} for job, costs in found]
    if not rows:
        parser.error(f"no case has {options.k!r} in its name")
    harness.show(f"compiled for an H100 by JAX {jax.__version__}", rows)


if __name__ == "__main__":
    main()
