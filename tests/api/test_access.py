import re

import httpx
import pytest

from convkernels.errors import ConvtuneError
from convtune.api import create_app
from convtune.settings import Settings
from tests.api.staging import stage

WRITE, READ = "write-9f3a", "read-41c7"
BEST = "/best?input=1,1,8&filter=1,1,3"
PROBLEM = {"input": [1, 1, 8], "filter": [1, 1, 3]}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with stage(tmp_path_factory.mktemp("guarded"), token=WRITE, read_token=READ) as staged:
        yield staged.server


@pytest.fixture
def stranger(guarded):
    with httpx.Client(base_url=guarded.url, trust_env=False, timeout=60) as http:
        yield http


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def calls(server):
    paths = server.get("/openapi.json")["paths"]
    return [(m.upper(), path.replace("{id}", "1")) for path in paths for m in paths[path]]


def test_all_but_the_probes_need_a_token(guarded, stranger):
    pages = [("GET", path) for path in ("/", "/docs", "/openapi.json", "/nowhere")]
    for method, path in calls(guarded) + pages:
        for headers in ({}, bearer("wrong"), bearer(WRITE[:-1]), {"Authorization": "Bearer"}):
            response = stranger.request(method, path, headers=headers)
            assert response.status_code == (200 if path in ("/healthz", "/readyz") else 401)
    assert response.headers["www-authenticate"] == "Bearer"
    assert response.json()["code"] == "unauthorized"


def test_the_read_token_only_reads(guarded, stranger):
    for method, path in calls(guarded):
        status = stranger.request(method, path, headers=bearer(READ)).status_code
        reads = method == "GET" or path == "/best"
        assert status in ((200, 404, 422) if reads else (403,)), (method, path)


def test_cached_answers_need_a_token_too(guarded, stranger):
    assert guarded.http.get(BEST).status_code == guarded.http.get(BEST).status_code == 200
    assert "convtune_cache_hits_total 0.0" not in guarded.http.get("/metrics").text
    assert stranger.get(BEST).status_code == 401
    assert stranger.get(BEST, headers=bearer(READ)).status_code == 200


def test_a_browser_trades_its_token_for_a_cookie(guarded, stranger):
    form = stranger.get('/devices?"><script>', headers={"Accept": "text/html"})
    assert form.status_code == 401
    assert 'type="password"' in form.text
    assert "<script>" not in form.text
    assert stranger.post("/sign-in", data={"token": "wrong"}).status_code == 401
    assert not stranger.cookies

    signed = stranger.post("/sign-in", data={"token": READ, "destination": "/devices"})
    assert (signed.status_code, signed.headers["location"]) == (303, "/devices")
    assert "HttpOnly" in signed.headers["set-cookie"]
    assert READ not in signed.headers["set-cookie"]
    assert stranger.get("/devices").status_code == 200
    assert stranger.post("/tune", json=PROBLEM).status_code == 403

    signed = stranger.post("/sign-in", data={"token": WRITE, "destination": "//elsewhere.invalid"})
    assert signed.headers["location"] == "/"
    assert stranger.post("/tune", json=PROBLEM, headers={"Origin": guarded.url}).status_code == 202
    foreign = stranger.post("/tune", json=PROBLEM, headers={"Origin": "http://127.0.0.1:1"})
    assert foreign.json()["code"] == "foreign_origin"

    stranger.post("/sign-out")
    assert stranger.get("/devices").status_code == 401
    assert not any(token in guarded.log.read_text() for token in (READ, WRITE))


def test_with_a_token_any_host_name_will_do(guarded):
    assert guarded.http.get(BEST, headers={"Host": "tuner.invalid"}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, None),
        ({"Host": "[::1]:8000"}, None),
        ({"Host": "127.0.0.1"}, None),
        ({"Host": "rebound.invalid:8000"}, "foreign_host"),
        ({"Host": "127.0.0.1.rebound.invalid"}, "foreign_host"),
        ({"Host": "rebound.invalid", "Authorization": "Bearer any"}, "foreign_host"),
        ({"Origin": "https://page.invalid"}, "foreign_origin"),
        ({"Origin": "null"}, "foreign_origin"),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, "foreign_origin"),
    ],
)
def test_without_a_token_foreign_hosts_and_origins_are_refused(staged, headers, code):
    assert staged.server.http.get(BEST).status_code == 200
    response = staged.server.http.get(BEST, headers=headers)
    assert (response.status_code, response.json().get("code")) == (403 if code else 200, code)


@pytest.mark.parametrize("tokens", [{}, {"read_token": READ}])
def test_another_address_needs_a_token(tmp_path, tokens):
    with pytest.raises(ConvtuneError, match="CONVTUNE_TOKEN"):
        create_app(Settings(host="0.0.0.0", database=str(tmp_path / "db"), token=None, **tokens))
    assert not list(tmp_path.iterdir())


def test_the_docs_page_needs_no_other_host(guarded):
    assets = re.findall(r'(?:src|href)="([^"]+)"', guarded.http.get("/docs").text)
    assert assets
    assert all(path.startswith("/") and guarded.http.get(path).is_success for path in assets)
