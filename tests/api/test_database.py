"""Front ends around their database: sharing it, losing it, and moving its contents."""

import json

from tests.api.staging import PLUGIN, stage
from tests.databases import running_postgres
from tests.servers import serve, wait_for


def test_an_export_gives_another_service_the_same_answers(tmp_path):
    with stage(tmp_path / "old") as old, serve(tmp_path / "new", "--no-worker") as new:
        problems = [old.problem() for _ in range(3)]
        for problem in problems:
            old.save(problem, *map(old.result, ("quick", "roomy", "naive"), (1, 2, 3)))
        old.server.http.post("/pins", json={"key": problems[0].key, "algorithm": "naive"})
        old.server.http.post("/bans", json={"family": "quick"})
        exported = old.server.http.get("/export").content
        assert json.loads(exported.splitlines()[0]) == {"format": "convtune", "version": 1}

        cut = new.http.post("/import", content=exported[:-20])
        assert (cut.status_code, cut.json()["code"]) == (422, "invalid_import")
        assert new.get("/devices")["devices"] == []

        assert new.http.post("/import", content=exported).json() == {
            "results": 9,
            "pins": 1,
            "bans": 1,
        }
        assert set(new.http.post("/import", content=exported).json().values()) == {0}
        answers = [new.get("/best", key=problem.key) for problem in problems]
        assert answers == [old.ask(problem) for problem in problems]
        assert [answer["time_us"] for answer in answers] == [3, 2, 2]


def test_two_front_ends_and_an_outage(tmp_path):
    with running_postgres() as postgres:
        database = postgres.create()
        with (
            stage(tmp_path, database=database) as staged,
            serve(tmp_path, "--no-worker", database=database, plugins=PLUGIN) as other,
        ):
            problem = staged.problem()
            staged.save(problem, staged.result("quick", 1), staged.result("roomy", 2))
            assert staged.winner(problem) == "quick"
            pin = other.http.post("/pins", json={"key": problem.key, "algorithm": "roomy"}).json()
            wait_for(lambda: staged.winner(problem) == "roomy")
            other.http.delete(f"/pins/{pin['id']}")
            wait_for(lambda: staged.winner(problem) == "quick")
            other.http.post("/bans", json={"family": "quick"})
            wait_for(lambda: staged.winner(problem) == "roomy")

            postgres.crash()
            http, fields = staged.server.http, problem.model_dump()
            for response in (
                http.get("/best", params={"key": staged.problem().key}),
                http.post("/tune", json=fields),
                http.post("/bans", json={"family": "roomy"}),
                *map(http.get, ("/readyz", "/jobs/1", "/devices", "/problems", "/export")),
            ):
                assert (response.status_code, response.json()["code"]) == (503, "database_down")
                assert int(response.headers["retry-after"]) > 0
            assert staged.winner(problem) == "roomy"
            assert http.get("/healthz").status_code == 200
            assert "convtune_database_up 0.0" in http.get("/metrics").text

            postgres.start()
            wait_for(lambda: other.answers("/readyz"))
            other.http.post("/bans", json={"family": "roomy"}).raise_for_status()
            wait_for(lambda: staged.ask(problem).get("source") == "heuristic")
