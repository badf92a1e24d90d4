"""A job's page, users' text, and how the pages fit a screen."""

# ruff: noqa: RUF001

import csv
import io

import pytest
from playwright.sync_api import expect

from convkernels.choose import Ban
from convkernels.variant import Variant
from tests.dashboard.reading import cells, downloaded, drawn, tiles

MARKUP = """<img src=x onerror=alert(1)>"'</title></script>{{ 7 * 7 }}&amp;""" + "w" * 120
FORMULAS = ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", " =1", "a;=1+1", "a\n=1+1", 'a;"=1']


def submit(staged, name, layers, **query):
    body = {"name": name, "layers": layers}
    response = staged.server.http.post("/tune", json=body, params=query)
    return f"/ui/jobs/{response.raise_for_status().json()['id']}"


def layer(staged, times, **notes):
    """`times` has ours and the baseline's for each op."""
    problem = staged.problem()
    for op, (time_us, baseline_us) in times.items():
        found = [staged.result("naive", baseline_us, baseline=True)] if baseline_us else []
        staged.save(problem.replace(op=op), staged.result("quick", time_us), *found)
    return {"input": problem.input, "filter": problem.filter, **notes}


def test_totals_count_repeats_and_compare_only_what_has_a_baseline(staged, visit):
    stem = {"fwd": (100, 300), "wgrad": (50, None)}
    block = {"fwd": (10, 20), "dgrad": (20, 40), "wgrad": (70, 90)}
    layers = [layer(staged, stem, name="stem", needs_input_grad=False)]
    layers.append(layer(staged, block, count=4))
    page = visit(staged.server, submit(staged, "net", layers))
    shown = tiles(page)
    assert [shown[name] for name in ("Total time", "cuDNN's first choice", "Total gain")] == [
        "550 µs",
        "900 µs",
        "1.80×",
    ]
    expect(page.locator(".tile").nth(2)).to_contain_text("on 4 of 5 problems")
    assert [row[1:] for row in cells(page.locator("#layers tbody tr"))] == [
        ["1", "100 µs quick", "", "50.0 µs quick", "150 µs", "3.00× for 1 of 2"],
        ["4", "10.0 µs quick", "20.0 µs quick", "70.0 µs quick", "400 µs", "1.50×"],
    ]
    assert ["forward", "140 µs", "380 µs", "2.71×"] in cells(page.locator(".sums tr"))
    assert drawn(page) == {
        "forward": [40, 100],
        "backward_data": [80, None],
        "backward_filter": [280, 50],
        "cuDNN's first choice": [600, None],
    }


def test_the_layouts_of_layout_any_are_not_added_up(staged, visit):
    problem = staged.problem()
    staged.save(problem, staged.result("quick", 30))
    staged.save(problem.replace(layout="nhwc"), staged.result("quick", 20))
    fields = {"input": problem.input, "filter": problem.filter}
    page = visit(staged.server, submit(staged, "both", [fields], layout="any", op="fwd"))
    assert tiles(page)["Total time"] == "30.0 µs"
    page.get_by_role("link", name="channels_last").click()
    expect(page.locator(".tile .value").first).to_have_text("20.0 µs")


def test_a_job_without_a_worker_says_so_and_can_be_cancelled(staged, visit):
    page = visit(staged.server, submit(staged, "waits", [layer(staged, {}) for _ in range(101)]))
    expect(page.get_by_text("no live worker has the device staged")).to_be_visible()
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#layers tbody tr")).to_have_count(1)
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("h1")).to_have_text("waits cancelled")
    assert staged.store.jobs.queue_lengths() == {"staged": 0}


def test_the_overview_keeps_an_old_unfinished_job_in_view(staged, visit):
    path, tuned = submit(staged, "old", [layer(staged, {})]), layer(staged, {"fwd": (1, 2)})
    for _ in range(8):
        submit(staged, "new", [tuned], op="fwd")
    page = visit(staged.server, "/")
    assert cells(page.locator("#queue tbody tr"))[0][1:3] == ["queued", "0 of 3"]
    staged.server.http.delete(path.removeprefix("/ui"))
    expect(page.locator("#queue")).not_to_contain_text("queued")


@pytest.fixture(scope="module")
def marked_up(staged):
    """The pages that show MARKUP, which stands wherever a user or a library can put text."""
    problem = staged.problem()
    failed = staged.result("sloppy", status="failed", reason=MARKUP)
    staged.save(problem, staged.result("quick", 10), staged.result("roomy", 20), failed)
    staged.store.rules.pin("staged", problem, Variant.of("quick"), MARKUP)
    staged.store.rules.ban(None, Ban("roomy"), MARKUP)
    fields = {"input": problem.input, "filter": problem.filter, "name": MARKUP}
    job = submit(staged, MARKUP, [fields], op="fwd")
    return {"/": 1, "/ui/jobs": 1, job: 2, "/ui/rules": 2, f"/ui/problem?key={problem.key}": 3}


def test_markup_stays_text(staged, visit, marked_up):
    for path, places in marked_up.items():
        page = visit(staged.server, path)
        assert page.locator("main").inner_text().count(MARKUP) == places, path
        expect(page.locator("main img")).to_have_count(0)
    page = visit(staged.server, "/ui/results")
    page.get_by_label("Search").fill(MARKUP)
    page.wait_for_url(lambda url: "search=" in url)
    page = visit(staged.server, page.url)  # A reload this soon can ask for the address before.
    expect(page.get_by_label("Search")).to_have_value(MARKUP)


def test_the_policy_stops_markup_that_did_get_in(staged, browser):
    with browser.new_page() as page:
        page.goto(staged.server.url)
        breach = page.evaluate("""() => new Promise(resolve => {
            document.addEventListener("securitypolicyviolation", e => resolve(e.violatedDirective));
            const script = document.createElement("script");
            script.textContent = "document.dispatchEvent(new Event('securitypolicyviolation'))";
            document.body.append(script);
        })""")
    assert breach == "script-src-elem"


def test_no_cell_of_a_download_is_a_formula(staged, visit):
    tuned = layer(staged, {"fwd": (1, 2)})
    names = [*FORMULAS, 'größe, "a-b"']
    path = submit(staged, "=2+2", [tuned | {"name": name} for name in names], op="fwd")
    rows = downloaded(visit(staged.server, path), "Download CSV")
    assert [row["layer"].replace("'", "") for row in rows] == names
    assert (rows[-1]["layer"], rows[-1]["workload"]) == (names[-1], "'=2+2")
    text = staged.server.http.get(f"{path}/layers.csv").text
    for delimiter in ",;\t":
        read = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        assert not [c for row in read for c in row if c.lstrip().startswith(tuple("=+-@"))]


@pytest.mark.parametrize("width", [360, 1024])
def test_nothing_needs_sideways_scrolling(staged, visit, marked_up, width):
    page = visit(staged.server, "/ui/workers", viewport={"width": width, "height": 800})
    for path in [*marked_up, "/ui/results", "/ui/submit"]:
        page.goto(path)
        expect(page.locator("canvas:not([width])")).to_have_count(0)
        too_wide = page.locator("html, .card").evaluate_all(
            "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.id || e.tagName)"
        )
        assert not too_wide, path


def test_page_and_charts_follow_the_colour_scheme(staged, visit, marked_up):
    page = visit(staged.server, "/", color_scheme="light")
    drawn(page)
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")
    page.wait_for_function("() => Object.values(Chart.instances)[0]?.options.color === '#98a2b4'")
