"""From the form to a result, with a real worker and tokens."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.reading import cells, tiles
from tests.servers import DEADLINE_S, serve

TOKEN, READ_TOKEN = "write-7c1d0e9b2f", "read-4a6e83d15c"
TUNED = {"timeout": 1000 * DEADLINE_S}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"token": TOKEN, "read_token": READ_TOKEN, "max_upload_bytes": "1MiB"}
    with serve(tmp_path_factory.mktemp("live"), worker_device="cpu", **settings) as running:
        yield running


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    with page.expect_navigation():
        page.get_by_role("button", name="Sign in").click()
    return page


@pytest.fixture
def form(server, visit):
    return sign_in(visit(server, "/ui/submit"), TOKEN)


def start(form, **fields):
    for label, text in fields.items():
        form.get_by_label(label, exact=True).fill(text)
    form.get_by_role("button", name="Start tuning").click()


def upload(form, name, content):
    form.get_by_label("A file").check()
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    form.get_by_label("File", exact=True).set_input_files(file)
    start(form)


def expect_complaint(form, label, words):
    field = form.get_by_label(label, exact=True)
    expect(field).to_have_accessible_description(re.compile(words))
    expect(field).to_be_focused()
    expect(form.locator("[aria-invalid]")).to_have_count(1)


def test_an_empty_service_explains_the_first_steps(tmp_path, visit):
    with serve(tmp_path, "--no-worker") as empty:
        page = visit(empty, "/")
        expect(page.get_by_role("heading", name="Start a worker")).to_be_visible()
        expect(page.locator("pre").last).to_contain_text(f"convtune tune --server {empty.url} ")
        for path in ("/ui/results", "/ui/jobs", "/ui/rules", "/ui/workers", "/ui/submit"):
            assert page.goto(path).status == 200
        start(page, Input="1x4x8x8", Filter="4x4x3x3")
        expect_complaint(page, "Device", "no device is known yet")


def test_a_shape_is_tuned_followed_and_tuned_again(server, form):
    start(form, Input="2, 4, 9, 9", Filter="6x4x3x3", Padding="same")
    expect(form.locator("h1")).to_have_text("3 problems done", **TUNED)
    form.locator("#layers tbody a").first.click()
    key = "fwd.f32.nchw.i2x4x9x9.f6x4x3x3.p1"
    expect(form.locator(".chosen")).to_contain_text(
        server.get("/best", key=key)["algorithm"]["name"]
    )
    expect(form.locator("pre").first).to_contain_text("Bearer $CONVTUNE_TOKEN")

    before = server.get("/results", key=key)
    form.get_by_role("button", name="Re-tune").click()
    expect(form.get_by_role("status")).to_contain_text("done", **TUNED)
    assert server.get("/results", key=key) != before

    form.get_by_role("link", name="Overview").click()
    expect(form.locator("#fleet")).to_contain_text("idle")
    assert tiles(form)["Workers"] == "1"


def test_errors_stand_beside_their_field(server, form):
    jobs = server.get("/jobs")
    start(form, Input="1x9x9x4", Filter="6x4x3x3")
    expect_complaint(form, "Input", "NHWC")
    start(form, Input="1x4x9x9", Stride="two")
    expect_complaint(form, "Stride", "'two' is not a whole number")
    form.get_by_text("Bias, activation").click()
    form.get_by_label("Output padding").fill("1")
    form.get_by_text("Bias, activation").click()
    start(form, Stride="2")
    expect_complaint(form, "Output padding", "only to a transposed")

    upload(form, "net.csv", b"input,filter\n1x4x9x9,6x4x3x3\n1x4x9x9,6x5x3x3\n")
    expect_complaint(form, "File", "net.csv: line 3: filter")
    upload(form, "big.onnx", bytes(8 * 2**20))
    expect_complaint(form, "File", "limit of 1,048,576 bytes")

    form.get_by_label("A network").check()
    form.get_by_label("Layout").select_option("NCHW4")
    start(form)
    expect_complaint(form, "Network", "NCHW4")
    assert server.get("/jobs") == jobs


def test_a_spreadsheet_is_uploaded_as_it_was_saved(form):
    form.get_by_label("Op", exact=True).select_option("forward")
    form.get_by_label("Dtype", exact=True).select_option("float16")
    text = "My layers\r\nName;Input;Filter;Count\r\nstém;1x4x8x8;4x4x3x3;3\r\n;;;\r\n"
    upload(form, "tiny net.csv", text.encode("utf-8-sig"))
    expect(form.locator("h1")).to_have_text("tiny net done", **TUNED)
    [row] = cells(form.locator("#layers tbody tr"))
    assert re.fullmatch(r"#1 stém 1.4.8.8 . 4.4.3.3 f16 nchw", row[0])
    assert row[1] == "3"


def test_a_shipped_network_is_queued(staged, visit):
    form = visit(staged.server, "/ui/submit")
    form.get_by_label("A network").check()
    form.get_by_label("Network", exact=True).select_option("vit_b_16")
    start(form)
    expect(form.locator("h1")).to_have_text("vit_b_16 queued")


def test_the_read_token_looks_and_cannot_change(server, visit):
    key = "fwd.f32.nchw.i1x2x6x6.f2x2x3x3"
    server.tune([key])
    page = visit(server, f"/ui/problem?key={key}")
    expect(sign_in(page, "guess").get_by_role("alert")).to_contain_text("not one of")
    sign_in(page, READ_TOKEN)
    expect(page.locator(".chosen")).to_be_visible()
    assert page.locator("main button").all_inner_texts() == ["Copy", "Copy"]
    for path in ("/ui/upload?file=a.csv", "/ui/networks/vit_b_16"):
        assert page.request.post(path).status == 403

    page.get_by_role("link", name="Overview").click()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    for path in ("/", "/ui/results.csv", f"/ui/problem.csv?key={key}"):
        assert page.request.get(path).status == 401


def test_an_open_page_asks_again_when_its_session_ends(server, visit):
    page = sign_in(visit(server, "/"), TOKEN)
    page.context.clear_cookies()
    expect(page.get_by_label("Token")).to_be_visible()
