import subprocess
import sys

from tests.servers import serve


def test_schemathesis_finds_no_server_error(tmp_path):
    # The limits keep small whatever work a valid draw asks for.
    limits = {"max_queued_tasks": 20, "max_wait_s": 0.01, "max_tensor_bytes": 2**20}
    options = ["--checks=not_a_server_error", "--phases=examples,fuzzing", "--max-examples=15"]
    options += [
        "--generation-deterministic",
        "--suppress-health-check=all",
        "--request-timeout=120",
    ]
    with serve(tmp_path, worker_device="cpu", **limits) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        metrics = server.http.get("/metrics").text
    assert 'route="/run",status="200"' in metrics
    assert 'route="/tune",status="422"' in metrics
    assert 'status="5' not in metrics
