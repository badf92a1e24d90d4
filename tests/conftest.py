import pytest

from convkernels.devices import gpu_count, open_device


def pytest_collection_modifyitems(items):
    if gpu_count():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, and none is visible"))


@pytest.fixture(scope="session")
def cpu():
    return open_device("cpu")


@pytest.fixture(scope="session")
def cuda():
    return open_device("cuda")


@pytest.fixture(scope="session")
def hopper(cuda):
    if cuda.target.architecture != 90:
        pytest.skip("needs a Hopper GPU")
    return cuda


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)
