"""What the command line does without a service."""

import re
import shlex

import pytest
import typer.main
from typer.testing import CliRunner

from convkernels.devices import gpu_count
from convtune.cli import app

COMMANDS = typer.main.get_command(app).commands
KEY = "fwd.f32.nchw.i1x3x8x8.f4x3x3x3"
HEAVY = {"cupy", "dbos", "fastapi", "httpx", "numpy", "onnx", "sqlalchemy", "torch", "uvicorn"}


def test_the_commands_are_those_of_the_manual():
    names = "serve worker tune best results run bench export import pin ban doctor"
    assert set(COMMANDS) == set(names.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(name):
    text = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "200"}).output
    examples = re.findall(rf"^ +convtune {name}\b([^|\n]*)", text.partition("Examples:")[2], re.M)
    assert examples
    for example in examples:
        COMMANDS[name].make_context(name, shlex.split(example))


@pytest.mark.parametrize(
    ("arguments", "code", "unwanted"),
    [(["--help"], 0, HEAVY | {"pydantic"}), (["best", KEY], 1, HEAVY | {"rich"})],
)
def test_starting_imports_nothing_heavy(offline, arguments, code, unwanted):
    offline.variables["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = set(re.findall(r"\| +(\w+)$", offline(*arguments, code=code).stderr, re.M))
    assert "typer" in imported
    assert not imported & unwanted


def test_dry_run_prints_what_was_read(offline):
    table = "Name;Input;Filter\n\x1b[2J[bold]a;1,3,8,8;4x3x3x3\n"
    options = ("-", "--dry-run", "--dtype", "half", "--layout", "NHWC", "--op", "dgrad")
    [problem] = offline.json("tune", *options, input=table)["problems"]
    assert (problem["op"], problem["dtype"]) == ("backward_data", "float16")
    assert (problem["layout"], problem["input"]) == ("channels_last", [1, 3, 8, 8])
    row = offline("tune", *options, input=table).stdout.splitlines()[1]
    assert row.split() == ["0", "[2J[bold]a", "1", "dgrad.f16.nhwc.i1x3x8x8.f4x3x3x3"]


def test_options_change_a_key(offline):
    listed = offline.json("tune", KEY, "--dry-run", "--op", "all", "--dtype", "bf16", "--full-bias")
    assert [(p["bias"], p["output_dtype"]) for p in listed["problems"]] == [
        ("full", "bfloat16")
    ] * 3


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("best", 2, "give a file, a network, a key"),
        ("best --input 8x56x56x64 --filter 64x64x3x3", 2, "channels-last (NHWC) order"),
        (f"best {KEY} --workspace-limit lots", 2, "workspace_limit"),
        (f"best {KEY} --server ftp://127.0.0.1", 2, "server: must be a URL"),
        ("tune resnet50 --stride 2", 2, "--stride: describes one problem"),
        ("tune missing.csv", 2, "missing.csv: is neither a file nor a shipped network"),
        ("results resnet50", 2, "takes one, not 68"),
        ("import missing.jsonl", 2, "missing.jsonl: No such file"),
        ("run --input 1000x512x512x512 --filter 512x512x1x1", 2, "its tensors take 1000.0 GiB"),
        ("serve --port 99999", 2, "--port: "),
        (f"best {KEY}", 1, "Start one with `convtune serve`"),
    ],
)
def test_a_failure_is_one_line_and_an_exit_code(offline, arguments, code, message):
    assert message in offline.error(*arguments.split(), code=code)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("CONVTUNE_CACHE_BYTES", "2,5GB", "CONVTUNE_CACHE_BYTES: '2,5GB' is not a size"),
        ("CONVTUNE_HEARTBEAT_S", "100", "CONVTUNE_WORKER_TIMEOUT_S: must be at least three"),
    ],
)
def test_a_bad_setting_is_named(offline, setting, value, message):
    offline.variables[setting] = value
    assert message in offline.error("doctor", "--database", "new.db", code=2)


def test_a_batch_that_the_file_overrules_is_pointed_out(offline):
    assert "no layer has batch 32" in offline("tune", "resnet50", "--batch", 32, "--dry-run").stderr


def test_a_failed_export_leaves_the_earlier_one(offline, tmp_path):
    (tmp_path / "all.jsonl").write_text("earlier")
    offline.error("export", "all.jsonl", code=1)
    assert (tmp_path / "all.jsonl").read_text() == "earlier"


def test_doctor_passes_here_and_changes_nothing(offline, tmp_path):
    report = offline.json("doctor", "--database", "sqlite:///new.db")
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    libraries = dict.fromkeys(("CuPy", "NVRTC", "cuDNN"), "ok" if gpu_count() else "skipped")
    assert statuses.items() >= {"driver": "ok", "database": "ok", **libraries}.items()
    assert not list(tmp_path.iterdir())


def test_doctor_fails_on_a_broken_database(offline, tmp_path):
    (tmp_path / "notes.db").write_text("not a database, " * 100)
    report = offline.json("doctor", "--database", "sqlite:///notes.db", code=1)
    assert not report["ok"]
    assert report["checks"][-1]["status"] == "failed"
    assert "notes.db" in report["checks"][-1]["detail"]
