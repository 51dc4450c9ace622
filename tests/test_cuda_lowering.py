"""What a program for an NVIDIA GPU lowers to: never a CPU call, and CUDA on request."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from chainrax import interp, layers, regularizers
from chainrax.cli import main
from chainrax.interp._backends import native
from chainrax.interp._backends.cuda import launcher, nvrtc
from tests.operations import IMAGES, OPERATIONS

# These compute nothing on a device, or only through others.
NO_OPERATIONS = {
    *("BSpline", "NoInterp", "backend_info", "mask", "Layer", "Linen", "constant"),
    *("Frozen", "freeze", "frozen_mask", "unfreeze", "astype", "flatten"),
    *("SpatialTransformer", "load", "save", "to_nnx"),
}


def test_the_table_has_every_public_operation():
    public = {*interp.__all__, *layers.__all__, *regularizers.__all__}
    assert public - NO_OPERATIONS <= {name.partition(",")[0] for name in OPERATIONS}


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_cpu_call(name):
    function = jax.jit(jax.value_and_grad(lambda x: (OPERATIONS[name](x) ** 2).sum()))
    text = jax.export.export(function, platforms=["cuda"])(
        jnp.ones((2, 6, 6, 2))
    ).mlir_module()
    assert "custom_call" not in text.replace("custom_call @cusparse", "")
    if name == "Conv":
        assert text.count("stablehlo.convolution") == 3
    elif name != "Dense":
        products = [
            line for line in text.splitlines() if "stablehlo.dot_general" in line
        ]
        assert all("HIGHEST" in line for line in products)


def lowered_for_cuda(backend):
    def gradient(x):
        return jax.grad(lambda x: interp.sample(x, x, 3, backend=backend).sum())(x)

    traced = jax.jit(gradient).trace(IMAGES)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_auto_means_xla_operations_on_a_gpu():
    assert "custom_call" not in lowered_for_cuda("auto")


@pytest.fixture
def launcher_is_built():
    try:
        launcher._open()
    except OSError as error:
        pytest.skip(str(error))


@pytest.mark.usefixtures("launcher_is_built")
def test_an_export_has_no_cuda_kernel():
    function = jax.jit(lambda x: interp.sample(x, x, 3, backend="native"))
    exported = jax.export.export(function, platforms=["cuda"])(IMAGES)
    assert "custom_call" not in exported.mlir_module()


@pytest.mark.usefixtures("launcher_is_built")
def test_a_missing_nvrtc_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    nvrtc._library.cache_clear()
    reason = r"NVRTC was not found .*install chainrax\[cuda\]"
    assert re.match(f"cannot run: {reason}", launcher.status())
    with pytest.raises(ValueError, match=f'on this GPU: {reason}. Use backend="auto"'):
        lowered_for_cuda("native")


@pytest.mark.usefixtures("launcher_is_built")
def test_a_missing_launcher_leaves_the_cpu_kernel_alone(monkeypatch):
    monkeypatch.setattr(launcher, "_FILE", "absent.so")
    launcher._open.cache_clear()
    assert re.match(
        "cannot run: the launcher .*install chainrax again", launcher.status()
    )
    with jax.default_device(jax.devices("cpu")[0]):
        found = interp.sample(IMAGES, np.ones((2, 1, 2)), 1, backend="native")
    np.testing.assert_array_equal(found[:, 0], IMAGES[:, 1, 1])


@pytest.mark.usefixtures("launcher_is_built")
def test_what_only_a_gpu_could_run_is_refused_on_a_cpu(monkeypatch):
    monkeypatch.setattr(native, "obstacle", lambda plan: "a reason")
    monkeypatch.setattr(nvrtc, "obstacle", lambda: "")
    traced = jax.jit(lambda x: interp.sample(x, x, 0, backend="native")).trace(IMAGES)
    with pytest.raises(ValueError, match="cannot run on a CPU: a reason"):
        traced.lower(lowering_platforms=("cpu",))


def test_info_says_what_a_gpu_uses_and_why(capsys):
    assert main(["info"]) == 0
    in_use, on_request = capsys.readouterr().out.splitlines()[-2:]
    assert re.search("on GPUs: xla .*never run on a card", in_use)
    assert on_request == f'backend="native" on GPUs {launcher.status()}'
