import pytest


@pytest.fixture
def tuned(staged):
    problem = staged.problem()
    staged.save(
        problem,
        staged.result("quick", 10),
        staged.result("roomy", 20, workspace_bytes=4096),
        staged.result("sloppy", status="wrong"),
    )
    assert staged.winner(problem) == "quick"
    return problem


def pin(staged, problem, algorithm):
    return staged.server.http.post("/pins", json={"problem": problem.key, "algorithm": algorithm})


def test_a_pin_comes_before_measurements_until_it_is_deleted(staged, tuned):
    made = pin(staged, tuned, {"name": "roomy"})
    assert made.status_code == 201
    answer = staged.ask(tuned)
    assert (answer["source"], answer["time_us"]) == ("pinned", 20)
    assert made.json() in staged.server.get("/pins")["pins"]
    path = f"/pins/{made.json()['id']}"
    assert staged.server.http.delete(path).status_code == 204
    assert staged.winner(tuned) == "quick"
    assert staged.server.http.delete(path).json()["code"] == "not_found"


def test_a_pin_that_breaks_a_constraint_is_a_refusal(staged, tuned):
    pin(staged, tuned, "roomy")
    assert staged.ask(tuned, workspace_limit=0)["minimum_workspace_bytes"] == 4096
    assert staged.winner(tuned, require="naive") == "attribute_mismatch"


def test_an_unmeasured_pin_has_no_time_and_yields_to_a_failed_check(staged, tuned):
    pin(staged, tuned, "naive")
    answer = staged.ask(tuned)
    assert (answer["source"], answer["time_us"]) == ("pinned", None)
    staged.save(tuned, staged.result("naive", status="wrong"))
    assert staged.winner(tuned) == "no_algorithm"


@pytest.mark.parametrize(
    ("algorithm", "status"),
    [("sloppy", 409), ("rooomy", 422), ("naive[tile=4]", 422), ("naive(", 422), ("direct", 422)],
)
def test_a_pin_that_could_never_answer_is_refused(staged, tuned, algorithm, status):
    assert pin(staged, tuned, algorithm).status_code == status
    assert staged.winner(tuned) == "quick"


def test_a_ban_holds_over_measurements_pins_and_guesses(staged, tuned):
    http, untuned = staged.server.http, staged.problem()
    ban = http.post("/bans", json={"family": "quick", "reason": "<b>inexact</b>"}).json()
    assert staged.server.get("/bans")["bans"] == [ban]
    assert staged.winner(tuned) == "roomy"
    pin(staged, tuned, "quick")
    assert staged.winner(tuned) == "no_algorithm"
    assert http.delete(f"/bans/{ban['id']}").status_code == 204
    assert staged.winner(tuned) == "quick"

    guess = staged.ask(untuned)["algorithm"]
    assert http.post("/bans", json={"algorithm": guess}).status_code == 201
    assert staged.ask(untuned)["algorithm"] != guess


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "family"),
        ({"family": "qick"}, "family"),
        ({"family": "quick", "algorithm": "naive"}, "family"),
        ({"algorithm": "naive[tile=4]"}, "algorithm"),
        ({"family": "quick", "device": "other"}, "device"),
        ({"family": "quick", "versions": {"nunpy": "2.0"}}, "versions"),
        ({"family": "quick", "problem": "all"}, "problem"),
        ([], "body"),
    ],
)
def test_a_ban_that_would_bar_nothing_is_refused(staged, body, field):
    assert staged.server.http.post("/bans", json=body).json()["field"] == field
    assert staged.server.get("/bans")["bans"] == []


def walk(server, name, **query):
    pages = [server.get(f"/{name}", limit=2, **query)]
    while after := pages[-1]["next"]:
        pages.append(server.get(f"/{name}", limit=2, after=after, **query))
    assert all(0 < len(page[name]) <= 2 for page in pages)
    return [item for page in pages for item in page[name]]


def test_pages_hold_everything_once(staged):
    for family in ("quick", "roomy", "sloppy"):
        problem = staged.problem(dtype="float16")
        staged.save(problem, staged.result(family, 1))
        pin(staged, problem, "naive")
        staged.server.http.post("/bans", json={"family": family})
        staged.server.http.post("/tune", json=problem.model_dump())
    for name in ("pins", "bans", "problems", "jobs"):
        whole = staged.server.get(f"/{name}", limit=1000)[name]
        assert len(whole) >= 3
        assert walk(staged.server, name) == whole
    [found] = walk(staged.server, "problems", dtype="f16", family="sloppy")
    assert (found["key"], found["time_us"]) == (problem.key, 1)
    for name in ("pins", "bans", "problems"):
        assert staged.server.http.get(f"/{name}?after=nonsense").json()["field"] == "after"


def test_algorithms_are_listed(staged):
    families = {family["name"]: family for family in staged.server.get("/algorithms")["algorithms"]}
    assert list(families["naive"]["devices"]) == ["cpu"]
    assert all(family["summary"] for family in families.values())
