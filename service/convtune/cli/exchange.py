"""`convtune export` and `convtune import`."""

import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Annotated

import typer

from convtune.cli.options import Service
from convtune.terminal import counted, print_json, progress, say

STANDARD = Path("-")


def export(
    *,
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="By default, standard output.", show_default=False),
    ] = STANDARD,
    service: Service,
) -> None:
    """Save all results, pins and bans as JSON Lines.

    Examples:
      convtune export results.jsonl
      convtune export | convtune import - --server http://other:8000
    """
    with service.client() as client:
        if file == STANDARD:
            sys.stdout.buffer.writelines(client.export())
            return
        # An earlier export stays whole until this one has arrived in full.
        with tempfile.TemporaryFile() as copy, progress(in_bytes=True) as bar:
            task, lines = bar.add_task("Exporting", total=None), 0
            for chunk in client.export():
                bar.advance(task, copy.write(chunk))
                lines += chunk.count(b"\n")
            copy.seek(0)
            with file.open("wb") as target:
                shutil.copyfileobj(copy, target)
    if service.json:
        print_json({"file": str(file), "lines": lines})
    else:
        say(f"wrote {counted(lines, 'line')} to {file}")


def import_(
    *,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="What `export` wrote; - for standard input.")
    ],
    service: Service,
) -> None:
    """Merge an export into the service. Doing it twice changes nothing.

    Examples:
      convtune import results.jsonl
    """
    with ExitStack() as stack:
        source: IO[bytes] = (
            sys.stdin.buffer if file == STANDARD else stack.enter_context(file.open("rb"))
        )
        if not source.seekable():  # A retry starts from the beginning.
            piped, source = source, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(piped, source)
        total = source.seek(0, 2)
        source.seek(0)
        bar = stack.enter_context(progress(in_bytes=True))
        watched = bar.wrap_file(source, total, description="Importing")  # type: ignore[arg-type]
        merged = stack.enter_context(service.client()).import_(watched)
    if service.json:
        print_json(merged)
    else:
        say("added or updated " + ", ".join(counted(count, kind[:-1]) for kind, count in merged))
