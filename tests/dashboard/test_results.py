"""The overview and the listing, over 120 problems with made-up timings."""

# ruff: noqa: RUF001

from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from convkernels.floor import layer_family
from convkernels.problem import Problem
from convtune.dashboard.pages.results import LAYER_FAMILIES
from convtune.workloads import expand, network, network_names
from tests.api.staging import stage
from tests.dashboard.reading import cells, downloaded, drawn, tiles


@pytest.fixture(scope="module")
def server(staged):
    """`quick` wins 90 dense float16 problems by 2x, and `roomy` 30 depthwise bfloat16 by 32x."""
    for number in range(120):
        dense = number % 4
        fields = {"dtype": "f16"} if dense else {"dtype": "bf16", "filter": "8x1x3x3", "groups": 8}
        time_us = 100 + number * 7 % 120
        found = [
            staged.result("quick" if dense else "roomy", time_us),
            staged.result("naive", time_us * (2 if dense else 32), baseline=True),
        ]
        staged.store.results.save(staged.platform.id, staged.problem(**fields), found, "full")
    return staged.server


def rows(page):
    return page.locator("#listing tbody tr")


def times(page):
    return [int(row[5].split()[0]) for row in cells(rows(page))]


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name).click()


def test_the_overview_says_which_families_win(server, visit):
    page = visit(server, "/")
    assert tiles(page)["Problems tuned"] == "120"
    assert tiles(page)["Gain over cuDNN's first choice"] == "4.00×"
    assert cells(page.locator("#wins tbody tr")) == [
        ["quick", "90", "", "2.00×"],
        ["roomy", "30", "", "32.0×"],
    ]
    assert drawn(page) == {"quick": [1, None], "roomy": [None, 1]}
    follow(page, "roomy")
    expect(rows(page)).to_have_count(30)
    expect(page.get_by_label("winner")).to_have_value("roomy")


def test_sorted_pages_go_forwards_and_back(server, visit):
    page = visit(server, "/ui/results")
    follow(page, "Time")
    pages = [times(page)]
    for _ in range(2):
        follow(page, "Next")
        pages.append(times(page))
    assert [time for one in pages for time in one] == list(range(219, 99, -1))
    expect(page.get_by_text("Next")).to_have_attribute("aria-disabled", "true")
    for earlier in pages[1::-1]:
        follow(page, "Previous")
        assert times(page) == earlier
    follow(page, "Time")
    assert times(page) == list(range(100, 150))


def test_search_and_filters_live_in_the_url(server, visit):
    page = visit(server, "/ui/results?sort=time_us&descending=false")
    follow(page, "Next")
    page.get_by_label("Search").press_sequentially("bfloat16 ∗ 8×1×3×3")
    expect(rows(page)).to_have_count(30)
    expect(page.get_by_label("Search")).to_be_focused()
    page.get_by_label("kind of layer").select_option("depthwise 2D")
    page.wait_for_url(lambda url: "layer_family=" in url)
    assert dict(parse_qsl(urlsplit(page.url).query)) == {
        "sort": "time_us",
        "descending": "false",
        "search": "bfloat16 ∗ 8×1×3×3",
        "layer_family": "depthwise 2D",
    }
    shared = visit(server, page.url)
    assert times(shared) == list(range(100, 220, 4))
    expect(shared.get_by_label("kind of layer")).to_have_value("depthwise 2D")
    shared.get_by_label("dtype").select_option("float16")
    expect(shared.get_by_text("No problem matches")).to_be_visible()


def test_the_download_holds_all_pages_of_what_is_filtered(server, visit):
    page = visit(server, "/ui/results?search=half")
    follow(page, "Next")
    listed = downloaded(page, "Download CSV")
    assert len({row["key"] for row in listed}) == len(listed) == 90
    assert {(row["algorithm"], row["gain"]) for row in listed} == {("quick", "2.0")}


def test_an_outage_is_announced_and_outlived(server, visit):
    page = visit(server, "/")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_loaded_page_draws_its_first_chart_without_fetching_a_script(tmp_path, visit):
    """A browser never retries a module that it failed to fetch, as it would in an outage."""
    with stage(tmp_path) as fresh:
        page = visit(fresh.server, "/")
        expect(page.locator("canvas")).to_have_count(0)
        page.route("**/*.js", lambda route: route.abort())
        fresh.save(fresh.problem(), fresh.result("quick", 100))
        assert drawn(page) == {"quick": [1]}


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/?device=absent", 422, "is not one of staged"),
        ("/ui/results?after=x", 422, "after: "),
        ("/ui/results?sort=colour", 422, "sort: "),
        ("/ui/results.csv?dtype=double", 422, "dtype: "),
        ("/ui/problem", 422, "key: "),
        ("/ui/problem?key=fwd.f32.nchw.i1x8x8x3.f4x3x3x3", 422, "NHWC"),
        ("/ui/jobs/absent", 404, "there is no job"),
        ("/ui/jobs/%00/layers.csv", 404, "there is no job"),
        ("/ui/rules?after=99999999999999999999", 422, "after: "),
    ],
)
def test_a_bad_address_gets_a_page_that_names_the_cause(server, path, status, cause):
    response = server.http.get(path)
    assert (response.status_code, response.headers["content-type"][:9]) == (status, "text/html")
    assert cause in response.text


def test_the_filter_offers_every_kind_of_layer():
    shipped = [problem for name in network_names() for problem in expand(network(name)).problems]
    product = Problem.parse({"kind": "ip", "input": "2x8", "filter": "4x8"})
    assert set(LAYER_FAMILIES) == set(map(layer_family, [*shipped, product]))
