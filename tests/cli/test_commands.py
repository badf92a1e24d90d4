"""The client commands, against a real service."""

import json
import signal

import numpy as np

from convtune import tensor_files
from tests.servers import serve


def test_tune_then_best_and_results(convtune):
    shape = ("--input", "2x5x9x7", "--filter", "3,5,3,3", "--padding", "same", "--bias")
    guess = convtune("best", *shape)
    assert "heuristic" in guess.stdout
    assert "convtune tune fwd.f32.nchw.i2x5x9x7.f3x5x3x3.p1.bias" in guess.stderr

    job = convtune.json("tune", *shape, "--op", "all")
    assert (job["status"], job["total"], job["done"]) == ("done", 3, 3)
    answer = convtune.json("best", *shape)
    assert answer["source"] == "measured"
    listed = convtune.json("results", answer["key"])["results"]
    assert answer["time_us"] == listed[0]["time_us"]
    assert len(convtune("results", *shape).stdout.splitlines()) == 2 + len(listed)
    contradiction = ("--require", "naive", "--require", "reproducible", "--exclude", "naive")
    assert "attribute_mismatch" in convtune.error("best", *shape, *contradiction, code=1)


def test_a_file_is_tuned_whole_or_not_at_all(convtune, tmp_path):
    good = "name,input,filter,count\na,1x2x11,2x2x3,2\nb,1x2x13,2x2x3,1\n"
    (tmp_path / "good.csv").write_text(good)
    (tmp_path / "bad.csv").write_text(good + "c,1x2x1,2x2x3,1\n")
    assert "bad.csv: line 4: filter: " in convtune.error("tune", "good.csv", "bad.csv", code=2)
    assert "0 of 2 problems measured" in convtune("best", "good.csv").stdout

    assert "good done: 2 of 2 problems tuned" in convtune("tune", "good.csv").stdout
    first, second = convtune.json("best", "good.csv")["answers"]
    total_us = 2 * first["time_us"] + second["time_us"]
    assert f"2 of 2 problems measured, {total_us:,.1f} us" in convtune("best", "good.csv").stdout
    refused = convtune.json("best", "good.csv", "--require", "naive", "--exclude", "naive", code=1)
    assert [answer["code"] for answer in refused["answers"]] == ["attribute_mismatch"] * 2


def test_run_reads_and_writes_tensor_files(convtune, tmp_path):
    key = "fwd.bf16.nchw.i1x1x4.f1x1x2"
    tensors = {"input": [[[1, 2, 3, 4]]], "filter": [[[10, 1]]]}
    (tmp_path / "in.json").write_text(json.dumps(tensors))
    np.savez(tmp_path / "in.npz", **tensors)
    printed = convtune.json("run", key, "--tensors", "in.json", "--algorithm", "naive")
    assert printed["tensors"] == {"output": [[[12, 23, 34]]]}
    assert printed["algorithm"]["name"] == "naive"
    convtune("run", key, "--tensors", "in.npz", "-o", "out.safetensors")
    output = tensor_files.unpack((tmp_path / "out.safetensors").read_bytes())["output"]
    assert (output.dtype.name, output.tolist()) == ("bfloat16", [[[12, 23, 34]]])
    assert "1x1x3" in convtune("run", key).stdout
    unread = convtune.error("run", key, "--tensors", "out.safetensors", code=2)
    assert "tensors.output: is not read here; expected input (bfloat16 [1, 1, 4])" in unread
    np.savez(tmp_path / "in.npz", **tensors | {"filter": output[..., :2]})  # It loses bfloat16.
    assert "tensors.filter: has dtype" in convtune.error("run", key, "--tensors", "in.npz", code=2)


def test_any_layout_tunes_both_and_picks_the_faster(convtune):
    key = "fwd.f32.nchw.i1x3x21.f2x3x2"
    assert convtune.json("tune", key, "--layout", "any")["done"] == 2
    times_us = [convtune.json("best", key, "--layout", one)["time_us"] for one in ("nchw", "nhwc")]
    assert convtune.json("best", key, "--layout", "any")["time_us"] == min(times_us)


def test_pins_and_bans_are_added_listed_and_removed(convtune):
    key = "fwd.f32.nchw.i1x3x17.f2x3x2"
    convtune("tune", key)
    pin = convtune.json("pin", key, "--algorithm", "naive", "--reason", "an audit")
    assert convtune.json("best", key)["source"] == "pinned"
    assert "an audit" in convtune("pin").stdout
    assert "'abacus' is not one of" in convtune.error("pin", "--device", "abacus", code=2)
    ban = convtune.json("ban", "naive")
    try:
        assert "naive (every variant)" in convtune("ban").stdout
        assert "no_algorithm" in convtune.error("best", key, code=1)
    finally:
        convtune("ban", "--remove", ban["id"])
    convtune("pin", "--remove", pin["id"])
    assert convtune.json("best", key)["source"] == "measured"
    assert "there is no pin" in convtune.error("pin", "--remove", pin["id"], code=1)


def test_an_export_moves_answers_to_a_service_without_workers(convtune, shell, tmp_path):
    key = "fwd.f32.nchw.i1x3x19.f2x3x2"
    convtune("tune", key)
    convtune("export", "all.jsonl")
    with serve(tmp_path / "other", "--no-worker", token="write-secret-0123") as server:
        assert "token" in shell(server=server.url).error("import", "all.jsonl", code=1)
        other = shell(server=server.url, token="write-secret-0123")
        assert other.json("import", "all.jsonl")["results"] > 0
        assert other.json("best", key) == convtune.json("best", key)
        assert "updated 0 results" in other("import", "-", input=convtune("export").stdout).stdout
        other("import", "-", input="not an export\n", code=2)

        # No worker takes a job here, so it waits until it is interrupted.
        assert other.json("tune", key, "--bias", "--no-wait")["status"] == "queued"
        waiting = other.start(
            "tune", key, "--force", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        )
        assert "worker" in waiting.stderr.readline()
        waiting.send_signal(signal.SIGINT)
        assert "cancelled" in waiting.communicate()[1]
        assert waiting.returncode == 130
