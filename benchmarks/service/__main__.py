"""Starts real servers on SQLite, runs the comparisons, and fails if one misses its target."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.service import cases
from benchmarks.service.bare import serve_bare
from benchmarks.service.filling import fill
from benchmarks.service.wire import TOKEN
from tests.servers import Server, serve

SMALL = 10_000
NAMES = ("cached", "freshness", "export", "growth", "batch", "tune", "run")


def rows(names: list[str], large: int, stack: ExitStack) -> Iterator[cases.Row]:
    folder = Path(stack.enter_context(TemporaryDirectory()))
    bare_url = stack.enter_context(serve_bare())

    def front_end(database: str) -> Server:
        return stack.enter_context(serve(folder, "--no-worker", database=database, token=TOKEN))

    @cache
    def holding(results: int) -> Server:
        database = str(folder / f"{results}.db")
        fill(database, results)
        return front_end(database)

    comparisons = {
        "cached": lambda: cases.cached(holding(SMALL), bare_url),
        "freshness": lambda: cases.freshness(holding(SMALL), front_end(holding(SMALL).database)),
        "export": lambda: cases.export(holding(large), holding(SMALL)),
        "growth": lambda: cases.growth(holding(large), holding(SMALL), (large, SMALL)),
        "batch": lambda: cases.batch(holding(large), large),
        "tune": lambda: cases.tune(holding(SMALL)),
        "run": lambda: cases.run(stack.enter_context(serve(folder, token=TOKEN)), bare_url),
    }
    for name in names:
        yield from comparisons[name]()


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.service", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument(
        "--results", type=int, default=1_000_000, help="in the large database; 100,000 or more"
    )
    arguments, missed = parser.parse_args(), False
    with ExitStack() as stack:
        for row in rows(arguments.only, arguments.results, stack):
            met = row.at_least <= row.ratio <= row.at_most
            target = f">= {row.at_least}" if row.at_least else f"<= {row.at_most}"
            verdict = f"{row.ratio:6.3f} {target:6} {'ok' if met else 'MISSED':6}"
            print(f"{verdict} {row.what}: {row.figures}", flush=True)
            missed |= not met
    return missed


sys.exit(main())
