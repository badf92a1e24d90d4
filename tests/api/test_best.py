import pytest

from convkernels.variant import Variant
from convtune.api import chooser
from convtune.schemas.requests import Wishes
from tests.api.staging import made_up_target, stage
from tests.servers import wait_for


@pytest.fixture
def tuned(staged):
    problem = staged.problem()
    staged.save(
        problem,
        staged.result("quick", 10, workspace_bytes=3 * 2**20, error=1e-3),
        staged.result("roomy", 20, workspace_bytes=4096, attributes={"reproducible"}),
        staged.result("naive", 90, attributes={"reproducible", "naive"}),
        staged.result("sloppy", status="wrong", reason="drops a tap"),
    )
    return problem


def test_the_fastest_is_the_answer(staged, tuned):
    answer = staged.ask(tuned)
    assert answer["algorithm"]["name"] == "quick"
    assert (answer["source"], answer["time_us"], answer["error"]) == ("measured", 10, 1e-3)
    assert (answer["key"], answer["device"]) == (tuned.key, "staged")
    assert answer["problem"] == tuned.model_dump(mode="json")


@pytest.mark.parametrize(
    ("query", "outcome"),
    [
        ({"require": "reproducible"}, "roomy"),
        ({"require": ["reproducible", "naive"]}, "naive"),
        ({"require": "", "exclude": ""}, "quick"),
        ({"exclude": "reproducible"}, "quick"),
        ({"workspace_limit": "3MiB"}, "quick"),
        ({"workspace_limit": "3MB"}, "roomy"),
        ({"workspace_limit": 0}, "naive"),
        ({"max_error": "1e-4"}, "roomy"),
        ({"workspace_limit": 0, "exclude": "naive"}, "workspace_too_small"),
        ({"require": "naive", "exclude": "reproducible"}, "attribute_mismatch"),
        ({"max_error": 0}, "no_algorithm"),
    ],
)
def test_constraints(staged, tuned, query, outcome):
    assert staged.winner(tuned, **query) == outcome


def test_a_workspace_refusal_names_the_least_that_is_enough(staged, tuned):
    query = {"key": tuned.key, "exclude": "naive", "workspace_limit": 4095}
    response = staged.server.http.get("/best", params=query)
    assert response.status_code == 409
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["minimum_workspace_bytes"] == 4096
    assert staged.winner(tuned, exclude="naive", workspace_limit=4096) == "roomy"


def test_every_spelling_names_the_same_problem(staged):
    problem = staged.problem(padding=[[1, 1], [0, 2]], dtype="bfloat16", layout="channels_last")
    shape = ",".join(map(str, problem.input))
    for query in (
        f"input={shape}&filter=8,8,3,3&padding=1,0:2&dtype=bf16&layout=NHWC",
        f"input={shape}&filter=8&filter=8&filter=3&filter=3&padding=[[1,1],[0,2]]"
        "&dtype=torch.bfloat16&layout=channels_last&bias=false",
        f"key={problem.key}",
    ):
        assert staged.server.http.get(f"/best?{query}").json()["key"] == problem.key


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ("input=1,1,8&filter=1,1,3&strides=2", "strides"),
        ("input=1,1,8", "filter"),
        ("input=1,1,2&filter=1,1,3", "filter"),
        ("input=1,0,8&filter=1,1,3", "input"),
        ("input=1,1,8&filter=1,1,3&dtype=f16&dtype=f32", "dtype"),
        ("input=1,1,8&filter=1,1,3&require=fast", "require"),
        ("input=1,1,8&filter=1,1,3&workspace_limit=-1", "workspace_limit"),
        ("input=1,1,8&filter=1,1,3&workspace_limit=much", "workspace_limit"),
        ("input=1,1,8&filter=1,1,3&max_error=nan", "max_error"),
        ("input=1,1,8&filter=1,1,3&shared_batch=0", "shared_batch"),
        ("input=1,1,8&filter=1,1,3&versions=cudnn", "versions"),
        ("input=1,1,8&filter=1,1,3&device=other", "device"),
        ("input=4096,4096,4096&filter=1,4096,3", "input"),
        ("key=fwd.f32.nchw.i1x1x8.f1x1x3&stride=2", "stride"),
        ("key=resnet", "key"),
        pytest.param("input=1,1,8&filter=1,1,3&versions=" + '{"a":' * 3000, "versions", id="deep"),
    ],
)
def test_bad_queries_name_their_field(staged, query, field):
    response = staged.server.http.get(f"/best?{query}")
    assert response.status_code == 422
    assert (response.json()["code"], response.json()["field"]) == ("invalid_problem", field)


def test_results_are_fastest_first(staged, tuned):
    results = staged.server.get("/results", key=tuned.key)["results"]
    assert [r["algorithm"]["name"] for r in results] == ["quick", "roomy", "naive", "sloppy"]
    assert (results[-1]["status"], results[-1]["reason"]) == ("wrong", "drops a tap")
    assert staged.server.get("/results", key=staged.problem().key)["results"] == []


def test_a_guess_says_so_and_obeys_constraints(staged):
    problem = staged.problem()
    guess = staged.ask(problem)
    assert (guess["source"], guess["time_us"], guess["error"]) == ("heuristic", None, None)
    strict = staged.ask(problem, workspace_limit=0, require="reproducible")
    assert strict["workspace_bytes"] == 0
    assert "reproducible" in strict["attributes"]
    assert staged.winner(problem, max_error=1) == "no_algorithm"


def test_a_guess_avoids_what_is_recorded_as_wrong(staged):
    problem = staged.problem()
    first = Variant(**staged.ask(problem)["algorithm"])
    staged.save(problem, staged.result(str(first), status="wrong"))
    second = staged.ask(problem)
    assert second["source"] == "heuristic"
    assert Variant(**second["algorithm"]) != first


def test_any_layout_picks_the_faster_tuned_one(staged):
    first = staged.problem()
    last = first.replace(layout="channels_last")

    def layout(**query):
        return staged.ask(first, layout="any", **query)["problem"]["layout"]

    assert staged.ask(first, layout="any")["source"] == "heuristic"
    staged.save(last, staged.result("roomy", 20, workspace_bytes=100))
    assert layout() == "channels_last"
    assert staged.winner(first, layout="any", workspace_limit=0) == "workspace_too_small"
    staged.save(first, staged.result("roomy", 10, workspace_bytes=200))
    assert layout() == "channels_first"
    assert layout(workspace_limit=150) == "channels_last"
    assert staged.ask(first, layout="any", workspace_limit=0)["minimum_workspace_bytes"] == 100


def test_a_shared_batch_names_only_the_variant(staged):
    problem = staged.problem()
    other = problem.replace(input=(3, *problem.input[1:]))
    assert staged.ask(other, shared_batch=4)["detail"] == "it is not tuned at batch 4"
    staged.save(
        problem,
        staged.result("quick", 1, attributes={"usable_depend_on_shape"}),
        staged.result("roomy", 2, workspace_bytes=1),
        staged.result("naive", 3, attributes={"naive"}),
    )
    staged.save(other, staged.result("naive", 1))
    answer = staged.ask(other, shared_batch=4)
    assert (answer["key"], answer["algorithm"]["name"]) == (other.key, "roomy")
    assert (answer["time_us"], answer["error"]) == (None, None)
    assert answer["workspace_bytes"] == 3 * 1024
    assert "reproducible" not in answer["attributes"]
    staged.save(other, staged.result("roomy", status="wrong"))
    assert staged.winner(other, shared_batch=4) == "naive"


def test_many_problems_get_an_outcome_each(staged, tuned):
    untuned, bad = staged.problem(), {"input": [1, 1, 2], "filter": [1, 1, 3]}
    fields = {"input": tuned.input, "filter": tuned.filter, "layout": "any"}
    body = {"problems": [tuned.key, bad, untuned.model_dump(), fields]}
    response = staged.server.http.post("/best?max_error=1e-4", json=body)
    first, second, third, fourth = response.json()["answers"]
    assert first == fourth == staged.ask(tuned, max_error=1e-4)
    assert (second["code"], second["field"]) == ("invalid_problem", "filter")
    assert (third["code"], third["status"]) == ("no_algorithm", 409)


def test_a_workload_is_answered_op_by_op(staged):
    layer = {"input": [2, 4, 9], "filter": [4, 4, 3], "count": 2, "needs_input_grad": False}
    body = {"name": "net", "layers": [layer]}
    answers = staged.server.http.post("/best?dtype=bf16", json=body).json()["answers"]
    assert [a["key"].split(".")[:2] for a in answers] == [["fwd", "bf16"], ["wgrad", "bf16"]]


def test_a_result_written_elsewhere_reaches_cached_answers(staged, tuned):
    def both():
        many = staged.server.http.post("/best", json={"problems": [tuned.key]}).json()
        return staged.ask(tuned)["time_us"], many["answers"][0]["time_us"]

    assert both() == both() == (10, 10)
    staged.store.results.save(staged.platform.id, tuned, [staged.result("naive", 5)])
    wait_for(lambda: both() == (5, 5))


def test_versions_and_devices(tmp_path):
    with stage(tmp_path) as staged:
        problem, old = staged.problem(), staged.platform
        staged.save(problem, staged.result("roomy", 10), staged.result("naive", 30))
        new = staged.store.fleet.add_platform(made_up_target(numpy="3.0"))
        staged.save(problem, staged.result("naive", 20, platform=new), platform=new)

        def listed(versions):
            return ",".join(f"{name}:{version}" for name, version in versions.items())

        assert staged.ask(problem)["time_us"] == 20
        assert staged.ask(problem, versions="numpy:2.0")["time_us"] == 10
        assert staged.ask(problem, versions=listed(old.target.versions))["time_us"] == 10
        without = {name: v for name, v in old.target.versions.items() if name != "roomy"}
        assert staged.ask(problem, versions=listed(without))["time_us"] == 30
        assert staged.winner(problem, versions="numpy:2.0,naive:other") == "no_algorithm"
        assert len(staged.server.get("/results", key=problem.key)["results"]) == 1

        ban = {"family": "naive", "versions": {"numpy": "3.0"}}
        assert staged.server.http.post("/bans", json=ban).status_code == 201
        assert staged.ask(problem)["source"] == "heuristic"
        assert staged.ask(problem, versions=listed(without))["time_us"] == 30

        staged.store.fleet.add_platform(made_up_target("Second"))
        staged.server.get("/readyz")
        assert "second, staged" in staged.ask(problem)["detail"]
        assert staged.ask(problem, device="second")["source"] == "heuristic"
        staged.server.http.post("/bans", json={"family": "roomy", "device": "second"})
        assert staged.winner(problem, device="staged", versions="numpy:2.0") == "roomy"
        devices = staged.server.get("/devices")["devices"]
        assert [(d["id"], d["versions"]["numpy"], d["workers"]) for d in devices] == [
            ("second", "2.0", 0),
            ("staged", "3.0", 0),
        ]


def test_guesses_stop_when_their_time_is_up(staged, tuned, monkeypatch):
    monkeypatch.setattr(chooser, "GUESSING_S", 0)
    asked = chooser.Chooser(staged.store, [staged.platform], [], Wishes())
    problems = [staged.problem(), staged.problem(), tuned]
    first, second, third = asked.outcomes([(problem, False) for problem in problems])
    assert (first.source, second.code, third.source) == ("heuristic", "busy", "measured")
    assert asked.ran_out_of_time
