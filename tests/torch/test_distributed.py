import subprocess
import sys

from tests.servers import DEADLINE_S, ROOT, environment


def test_two_ranks_with_different_batches_share_the_first_ranks_plans(cpu_server, tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.torch.rank", str(rank), tmp_path, cpu_server.url],
            cwd=ROOT,
            env=environment() | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(DEADLINE_S) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    files = {path.name: path.read_text() for path in tmp_path.glob("*.json")}
    assert files.keys() == {"plans-0.json", "used-0.json", "used-1.json"}
    assert files["used-0.json"] == files["used-1.json"]
    assert files["plans-0.json"].count("unseen shape") == 11
