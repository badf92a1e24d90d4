import pytest
import torch

from tests.servers import serve


@pytest.fixture(scope="session")
def cpu_server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("server"), worker_device="cpu") as running:
        yield running


@pytest.fixture(scope="session")
def cuda_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serve(folder, worker_device="cuda", plugins="tests.torch.few_families") as running:
        yield running


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.fixture
def url(request, place):
    """A service with a worker for `place`."""
    return request.getfixturevalue(f"{place}_server").url


@pytest.fixture(autouse=True)
def plain_job(monkeypatch):
    for name in ("SERVER", "DISABLE", "TOKEN", "READ_TOKEN"):
        monkeypatch.delenv(f"CONVTUNE_{name}", raising=False)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
