"""Runs the `sh` and `python` blocks of the README and the docs, each page against its own server.

A comment on the line before a block changes that: `<!-- not run: why -->` leaves it out, and
`<!-- file: NAME -->` saves it for the blocks that follow.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from tests.servers import ROOT, environment, serve

BLOCK = re.compile(
    r"^(?: *<!-- (?P<directive>not run|file): *(?P<argument>[^\n]+?) *-->\n+)?"
    r" *```(?P<language>\w*)\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
SHELLS = ("sh", "bash", "shell")
EXAMPLE_SERVER = re.compile(r"http://[\w.-]+:8000|\b(?:localhost|127\.0\.0\.1):8000")


def blocks(page):
    return [
        block
        for block in BLOCK.finditer(page.read_text(encoding="utf-8"))
        if block["directive"] == "file"
        or (not block["directive"] and block["language"] in (*SHELLS, "python"))
    ]


def script(page, url):
    """One Python program for a page, so that its Python blocks share their names."""
    steps = ["import pathlib, subprocess", "names = {'__name__': '__main__'}"]
    for block in blocks(page):
        line = block.string.count("\n", 0, block.start("text"))
        place = f"{page.name}:{line}"
        assert "://" not in EXAMPLE_SERVER.sub("", block["text"]), f"{place} names another host"
        text = EXAMPLE_SERVER.sub(url, dedent(block["text"]))
        steps.append(f"print('---', {place!r}, flush=True)")
        if block["directive"]:
            steps.append(f"pathlib.Path({block['argument']!r}).write_text({text!r}, 'utf-8')")
        elif block["language"] == "python":
            steps.append(f"exec(compile({text!r}, {place!r}, 'exec'), names)")
        else:
            assert not re.search(r"^(make|pip|git|docker)\b|convtune (serve|worker)", text, re.M), (
                f"{place} installs or serves: mark it <!-- not run: ... -->"
            )
            command = ["bash", "-euo", "pipefail", "-c", text]
            steps.append(f"subprocess.run({command!r}, check=True)")
    return "\n".join(steps)


def run_page(page, server, folder):
    (folder / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\nnoproxy = *\n")
    variables = environment(server=server.url, database=server.database)
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    (folder / "examples.py").write_text(script(page, server.url), encoding="utf-8")
    return subprocess.run(
        [sys.executable, "examples.py"],
        cwd=folder,
        env=variables | {"CURL_HOME": str(folder)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path):
    with serve(tmp_path / "server", worker_device="cpu") as server:
        finished = run_page(page, server, tmp_path)
    assert finished.returncode == 0, finished.stdout[-6000:]


def test_a_broken_example_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "<!-- not run: it fails -->\n```sh\nfalse\n```\n"
        "<!-- file: path.txt -->\n```text\nnowhere\n```\n"
        "```sh\ncurl http://tuner:8000/$(cat path.txt) | cat\n```\n"
    )
    with serve(tmp_path / "server", "--no-worker") as server:
        finished = run_page(page, server, tmp_path)
    assert finished.returncode != 0
    assert "404" in finished.stdout
