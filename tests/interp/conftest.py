import pytest

from chainrax import interp


@pytest.fixture(scope="session")
def native():
    if (info := interp.backend_info()).name != "native":
        pytest.skip(info.reason)


@pytest.fixture(params=["native", "xla"])
def backend(request):
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param
