import json
import socket
import subprocess
import sys

import pytest

from tests.servers import environment, server  # noqa: F401


class Shell:
    """Runs `convtune` as a user does, in a process of its own."""

    def __init__(self, folder, **settings):
        self.folder = folder
        self.variables = environment(**settings)

    def start(self, *arguments, **options):
        command = [sys.executable, "-m", "convtune", *map(str, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            command, cwd=self.folder, env=self.variables, text=True, **pipes, **options
        )

    def __call__(self, *arguments, code=0, input=""):
        process = self.start(*arguments)
        stdout, stderr = process.communicate(input)
        assert process.returncode == code, stdout + stderr
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def error(self, *arguments, code):
        """The one line that a failure prints."""
        finished = self(*arguments, code=code)
        assert not finished.stdout
        [line] = finished.stderr.splitlines()
        return line


@pytest.fixture
def shell(tmp_path):
    return lambda **settings: Shell(tmp_path, **settings)


@pytest.fixture
def convtune(shell, server):  # noqa: F811
    return shell(server=server.url)


@pytest.fixture
def offline(shell):
    """Its server's port is ours, and refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield shell(server=f"127.0.0.1:{closed.getsockname()[1]}")
