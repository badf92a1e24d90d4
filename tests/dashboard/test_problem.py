"""The problem page, over made-up timings whose right reading is known."""

# ruff: noqa: RUF001

import subprocess
import sys

import pytest
from playwright.sync_api import expect

from convkernels.floor import floor_us
from convkernels.form import Form
from convkernels.result import Result
from convkernels.variant import Variant
from tests.api.staging import made_up_target
from tests.dashboard.reading import cells, downloaded, drawn, tiles
from tests.servers import environment

MIB = 2**20


@pytest.fixture
def problem(staged):
    problem, result = staged.problem(), staged.result
    staged.save(
        problem,
        result("roomy", 100, workspace_bytes=4 * MIB, spread_us=6, attributes=["reproducible"]),
        result("quick", 104, workspace_bytes=MIB),
        result("sloppy", 150, workspace_bytes=2 * MIB),
        result("sloppy[tile=2]", 200, workspace_bytes=2 * MIB),
        result("sloppy[tile=3]", 250, workspace_bytes=2 * MIB, baseline=True),
        result("naive", 900),
        result("quick[tile=2]", status="wrong", reason="output[3] is 1, not 2"),
        result("quick[tile=3]", status="unavailable", reason="needs an even width"),
    )
    yield problem
    for ban in staged.store.rules.bans():
        staged.store.rules.unban(ban.id)


@pytest.fixture
def page(staged, visit, problem):
    return visit(staged.server, f"/ui/problem?key={problem.key}&device=staged")


def verdicts(page):
    return {row[0].split()[-1]: row[6] for row in cells(page.locator(".candidates tbody tr"))}


def answer(staged, problem):
    told = staged.ask(problem, device="staged")
    return told["algorithm"]["name"], told["source"]


def press(page, algorithm, action):
    page.locator(f"button[data-algorithm='{algorithm}']", has_text=action).click()
    return page.get_by_role("dialog")


def test_it_gives_the_gain_the_floor_and_each_candidates_verdict(staged, problem, page):
    shown = tiles(page)
    floor = floor_us(Form.of(problem), staged.platform.target)
    assert float(shown.pop("Over the floor")[:-1]) == pytest.approx(100 / floor, rel=0.01)
    assert shown == {
        "Time": "100 µs",
        "Gain over cuDNN's first choice": "2.50×",
        "Workspace": "4 MiB",
    }
    first = cells(page.locator(".candidates tbody tr"))[0]
    assert first[:6] == ["roomy", "100 µs ± 3.00 µs", "", "4 MiB", "1.0e-06", "reproducible"]
    assert verdicts(page) == {
        "roomy": "the answer frontier",
        "quick": "4.0% slower frontier",
        "sloppy": "1.50× as slow",
        "sloppy[tile=3]": "2.50× as slow cuDNN's first choice",
        "naive": "9.00× as slow frontier",
    }
    page.get_by_label("Show all").check()
    assert verdicts(page)["sloppy[tile=2]"] == "2.00× as slow"
    expect(page.get_by_text("output[3] is 1, not 2")).to_be_visible()
    page.get_by_text("not available here").click()
    expect(page.get_by_text("needs an even width")).to_be_visible()


def test_the_frontier_is_what_best_answers_under_each_limit(staged, problem, page):
    limits = (0, MIB, 4 * MIB, 64 * MIB)
    answers = [staged.ask(problem, device="staged", workspace_limit=most) for most in limits]
    assert [point["y"] for point in drawn(page)["frontier"]] == [a["time_us"] for a in answers]


def test_pin_and_unpin(staged, problem, page):
    dialog = press(page, "naive", "Pin")
    dialog.get_by_label("Reason").fill("bisecting")
    dialog.get_by_role("button", name="Pin").click()
    expect(page.locator("#pinned")).to_contain_text("Pinned to naive: bisecting")
    assert answer(staged, problem) == ("naive", "pinned")
    assert tiles(page)["Time"] == "900 µs"
    assert verdicts(page)["roomy"] == "as fast or faster, but another is pinned frontier"
    page.get_by_role("button", name="Unpin").click()
    expect(page.locator("#pinned")).to_be_hidden()
    assert answer(staged, problem) == ("roomy", "measured")


def test_ban_families_and_lift_one(staged, problem, page):
    dialog = press(page, "roomy", "Ban")
    expect(dialog.locator("option:checked").first).to_have_text("all of roomy")
    dialog.get_by_role("button", name="Ban").click()
    expect(page.locator(".chosen")).to_contain_text("quick")
    assert answer(staged, problem) == ("quick", "measured")
    page.get_by_label("Show all").check()
    dialog = press(page, "sloppy[tile=2]", "Ban")
    dialog.get_by_label("What").select_option(label="all of sloppy")
    dialog.get_by_label("Where").select_option(label="every device")
    dialog.get_by_label("Reason").fill("inexact")
    page.keyboard.press("Enter")
    expect(page.get_by_text("banned: inexact")).to_have_count(3)
    expect(page.get_by_label("Show all")).to_be_checked()
    assert [point["y"] for point in drawn(page)["frontier"]] == [900, 104, 104]

    page.get_by_role("link", name="Pins and bans").click()
    expect(page.locator("#bans tbody tr")).to_have_count(2)
    assert [row[:3] for row in cells(page.locator("#bans tbody tr"))] == [
        ["roomy whole family", "staged", ""],
        ["sloppy whole family", "every device", "inexact"],
    ]
    page.get_by_role("button", name="Lift").first.click()
    expect(page.locator("#bans tbody tr")).to_have_count(1)
    assert answer(staged, problem) == ("roomy", "measured")


def test_a_ban_of_one_variant_spares_its_family(staged, problem, page):
    plans = [Variant.of("cudnn", engine=engine) for engine in (1, 2)]
    staged.save(problem, *(Result(algorithm=v, status="ok", time_us=v["engine"]) for v in plans))
    page.reload()
    press(page, plans[0], "Ban").get_by_role("button", name="Ban").click()
    expect(page.locator(".chosen")).to_contain_text(str(plans[1]))
    assert verdicts(page)[str(plans[0])] == "banned"


def test_a_refused_ban_is_explained_in_its_dialog(page):
    dialog = press(page, "sloppy[tile=3]", "Ban")
    dialog.get_by_role("button", name="Ban").click()
    expect(dialog.get_by_role("alert")).to_contain_text("algorithm: sloppy[tile=3] ")


def test_results_of_other_versions_are_shown_and_never_chosen(staged, visit):
    problem = staged.problem()
    old = staged.result("quick", 10, requires={"numpy": "1.0"})
    staged.save(problem, old, staged.result("naive", 50))
    page = visit(staged.server, f"/ui/problem?key={problem.key}&device=staged")
    assert verdicts(page) == {
        "quick": "needs numpy 1.0; the workers have 2.0",
        "naive": "the answer frontier",
    }


def test_other_devices_and_layouts(staged, problem, page):
    other = staged.store.fleet.add_platform(made_up_target("Other"))
    last = problem.replace(layout="nhwc")
    staged.save(last, staged.result("quick", 70), platform=other)
    page.reload()
    assert cells(page.locator("#siblings tr")) == [
        ["channels_first other", "not tuned", "Tune"],
        ["channels_last other", "quick", "70.0 µs"],
        ["channels_first staged", "roomy", "100 µs"],
        ["channels_last staged", "not tuned", "Tune"],
    ]
    page.get_by_role("link", name="channels_last").last.click()
    expect(page.locator("#facts")).to_contain_text("a guess")
    assert tiles(page)["Time"] == "–"


def test_the_copied_snippets_run(page):
    page.context.grant_permissions(["clipboard-read"])
    for title, program in (("curl", "bash"), ("Python", sys.executable)):
        page.get_by_role("button", name=f"Copy {title}").click()
        code = page.evaluate("navigator.clipboard.readText()")
        ran = subprocess.run([program, "-c", code], env=environment(), capture_output=True)
        assert b"roomy" in ran.stdout, (code, ran.stderr)


def test_the_download_holds_every_candidate(page):
    rows = downloaded(page, "CSV")
    assert [row["status"] for row in rows] == [*["ok"] * 6, "wrong", "unavailable"]
    assert (rows[0]["algorithm"], rows[0]["time_us"]) == ("roomy", "100.0")
