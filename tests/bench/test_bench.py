"""`convtune bench`, on the GPU if there is one."""

import json
import subprocess
import sys

import pytest

from convtune import InvalidProblem
from convtune.bench.cases import select
from convtune.bench.sheet import Row, Sheet
from convtune.bench.summary import print_summary
from convtune.workloads import Defaults
from tests.servers import environment, free_port

LAYERS = [
    {"input": [2, 3, 16, 16], "filter": [8, 3, 3, 3], "stride": 2, "needs_input_grad": False},
    {"input": [2, 8, 8, 8], "filter": [8, 1, 3, 3], "groups": 8, "padding": 1, "count": 3},
    {"input": [2, 8, 8, 8], "filter": [8, 1, 3, 3], "groups": 8, "padding": 1, "bias": True},
    {"input": [2, 16, 9], "filter": [16, 16, 2], "stride": 2, "transposed": True},
    {"input": [2, 16, 9], "filter": [16, 16, 2], "padding": "same", "op": "forward"},
]
DEFAULTS = Defaults(dtype="bfloat16", layout="channels_last")


def bench(*arguments):
    command = [sys.executable, "-m", "convtune", "bench", *map(str, arguments)]
    variables = environment() | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_it_tunes_times_and_resumes(tmp_path):
    workload, path = tmp_path / "net.json", tmp_path / "rows.json"
    workload.write_text(json.dumps({"name": "net", "layers": LAYERS}))
    options = workload, "--json", path, "--regret"
    first = bench(*options, "--family", "depthwise", "--op", "fwd")
    assert first.returncode == 0, first.stderr
    before = json.loads(path.read_text())
    assert [(row["layer"], row["count"]) for row in before["rows"]] == [(1, 3), (2, 1)]
    assert before["rows"][0]["time_us"] == before["rows"][1]["time_us"]

    second = bench(*options)
    assert second.returncode == 0, second.stderr
    sheet = json.loads(path.read_text())
    assert len(sheet["rows"]) == 11
    assert all(row in sheet["rows"] for row in before["rows"])
    assert all(min(r["time_us"], r["torch_us"], r["guess_us"]) > 0 for r in sheet["rows"])
    assert sheet["tune_seconds"] > before["tune_seconds"] > 0
    assert sheet["torch_tune_seconds"] > before["torch_tune_seconds"] > 0
    assert "PyTorch has no convolution with uneven or negative padding" in second.stdout
    assert bench("--summary", "--json", path).stdout == second.stdout

    # With nothing left to measure, it asks no server.
    nobody = f"http://127.0.0.1:{free_port()}"
    assert bench(*options, "--family", "transposed", "--server", nobody).returncode == 0

    kept, other = path.read_text(), bench(*options, "--dtype", "fp16")
    assert (other.returncode, path.read_text()) == (2, kept)
    assert "was measured with bfloat16" in other.stderr
    assert bench(workload, "--json", workload).returncode == 2
    assert json.loads(workload.read_text())["layers"] == LAYERS


def test_selection():
    suite = select([], DEFAULTS, False, [], [], None)
    assert (len(suite), len({case.workload for case in suite})) == (942, 15)
    assert not any(case.problem.bias for case in suite)
    assert all((c.problem.rank == 1) == (c.problem.layout == "channels_first") for c in suite)

    def sample():
        return select([], DEFAULTS, True, ["wgrad"], ["Depthwise_3D", "grouped"], 20)

    assert sample() == sample()
    assert len(sample()) == 20
    assert {(case.family, case.problem.op, case.problem.bias) for case in sample()} == {
        (family, "backward_filter", True) for family in ("depthwise 3D", "grouped")
    }
    with pytest.raises(InvalidProblem, match=r"family: 'grouped' is not one of .*pointwise"):
        select(["resnet50"], DEFAULTS, False, [], ["grouped"], None)


def test_the_summary_weights_by_count(capsys):
    def row(workload, count, time_us, torch_us):
        place = {"workload": workload, "layer": 0, "op": "forward", "family": "pointwise"}
        times = {"time_us": time_us, "torch_us": torch_us, "floor_us": 5, "guess_us": 2 * time_us}
        return Row(**place, **times, count=count, key=f"k{time_us}", algorithm="gemm")

    rows = [row("a", 9, 100, 1000), row("a", 1, 350, 1000), row("b", 1, 200, 100)]
    print_summary(Sheet(settings={}, rows=[*rows, row("c", 1, 10.9, 10.9 / 1.05)]))
    printed = capsys.readouterr().out
    words = [line.split() for line in printed.splitlines()]
    assert ["a", "2", "10.000", "1.250", "0.050", "8.00x", "25.00x"] in words
    assert f"over 3 networks: {(8 * 0.5 / 1.05) ** (1 / 3):.2f}x" in printed
    assert "slower than PyTorch: 1\n" in printed
    assert "2.00x in total" in printed
