import jax
import pytest

from chainrax.interp._backends.cuda import launcher
from tests.interp.cuda import host


@pytest.fixture(scope="module")
def mock_driver():
    try:
        launcher._open()
    except OSError as error:
        pytest.skip(str(error))
    with host.on_the_host() as driver:
        yield driver


@pytest.fixture(scope="module")
def kernels(request):
    """`backend="native"` runs the CUDA kernels: on a card, or else on the host."""
    if jax.default_backend() != "gpu":
        request.getfixturevalue("mock_driver")
