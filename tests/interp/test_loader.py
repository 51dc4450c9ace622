"""A kernel that jaxlib refuses must not take JAX's CPU back end with it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from chainrax.interp._backends import loader

ANCIENT_KERNEL = """
#include "xla/ffi/api/c_api.h"
extern "C" {
int chainrax_ffi_major() { return 0; }
int chainrax_ffi_minor() { return 0; }
const char* chainrax_isa() { return "baseline"; }
#define HANDLER(name) \\
  XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { \\
    auto* query = (XLA_FFI_Metadata_Extension*)frame->extension_start; \\
    query->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, 0}; \\
    return nullptr; \\
  }
%s
}
"""
PROGRAM = """
import numpy as np
from chainrax import interp
print(interp.backend_info())
print(interp.sample(np.ones((1, 3, 3, 1)), np.ones((1, 1, 2)), 1).item())
"""


def run(program, **environment):
    command = [sys.executable, "-c", program]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.usefixtures("native")
def test_a_kernel_that_is_too_old_falls_back_to_xla(tmp_path):
    targets = set(re.findall(r'"(chainrax_\w+)"', Path(loader.__file__).read_text()))
    source, kernel = tmp_path / "kernel.cc", tmp_path / "kernel.so"
    source.write_text(ANCIENT_KERNEL % " ".join(f"HANDLER({t})" for t in targets))
    compiler = [os.getenv("CXX", "c++"), "-std=c++17", "-shared", "-fPIC"]
    subprocess.run(
        [*compiler, "-I", jax.ffi.include_dir(), source, "-o", kernel], check=True
    )
    info, value = run(PROGRAM, CHAINRAX_KERNEL=str(kernel))
    assert "name='xla'" in info
    assert "API version" in info
    assert float(value) == 1


@pytest.mark.usefixtures("native")
def test_a_known_jaxlib_is_left_unstarted():
    program = """
import jax
from chainrax import interp
from chainrax.interp._backends import loader
loader._KNOWN_FFI = loader._KNOWN_FFI[0], loader._running_ffi_version()
print(interp.backend_info().name)
jax.config.update("jax_num_cpu_devices", 3)
print(len(jax.devices("cpu")))
"""
    assert run(program) == ["native", "3"]
