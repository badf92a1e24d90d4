import pytest

from tests.api.staging import stage
from tests.servers import server  # noqa: F401


@pytest.fixture(scope="session")
def _staged(tmp_path_factory):
    with stage(tmp_path_factory.mktemp("staged")) as staged:
        yield staged


@pytest.fixture
def staged(_staged):
    yield _staged
    for ban in _staged.server.get("/bans")["bans"]:
        _staged.server.http.delete(f"/bans/{ban['id']}")
