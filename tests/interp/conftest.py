import jax
import pytest

from chainrax import interp


@pytest.fixture
def native():
    if (info := interp.backend_info()).name != "native":
        pytest.skip(info.reason)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["native", "xla"])
def backend(request):
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param
