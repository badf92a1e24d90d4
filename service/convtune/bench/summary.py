"""What a benchmark prints. Times are weighted by each layer's count."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from convtune.bench.sheet import Row, Sheet
from convtune.terminal import counted, print_table, say

LISTED = 12


class Total(NamedTuple):
    ops: int
    time_us: float
    torch_us: float
    floor_us: float

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Total":
        sums = (sum(row.count * getattr(row, name) for row in rows) for name in cls._fields[1:])
        return cls(len(rows), *sums)

    @property
    def ratio(self) -> float:
        return self.torch_us / self.time_us


def totals(rows: Iterable[Row], field: str) -> dict[str, Total]:
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, field)].append(row)
    return {name: Total.of(groups[name]) for name in sorted(groups)}


def is_slower(row: Row) -> bool:
    return row.time_us - row.torch_us > max(0.03 * row.torch_us, 1.0)


def print_summary(sheet: Sheet) -> None:
    settings = ", ".join(f"{name} {value}" for name, value in sheet.settings.items())
    say(f"{sheet.device}, PyTorch {sheet.torch}: {settings}")
    if sheet.rows:
        _print_totals(sheet.rows)
        _print_gaps(sheet.rows)
        _print_regret(sheet.rows)
    _section(
        f"Tuning: {sheet.tune_seconds:.1f} s; PyTorch's search: {sheet.torch_tune_seconds:.1f} s"
    )
    if sheet.untimed:
        say(f"{counted(len(sheet.untimed), 'problem')} tuned but not timed: run again to resume")
    for title, reasons in (("Skipped", sheet.skipped), ("FAILED", sheet.failures)):
        for key, reason in reasons.items():
            say(f"{title} {key}: {reason}")


def _section(line: str) -> None:
    print()
    say(line)


def _print_totals(rows: Sequence[Row]) -> None:
    def cells(total: Total) -> list[object]:
        times = (f"{us / 1e3:.3f}" for us in (total.torch_us, total.time_us, total.floor_us))
        return [total.ops, *times, f"{total.ratio:.2f}x", f"{total.time_us / total.floor_us:.2f}x"]

    for title, field in (("family", "family"), ("op", "op"), ("network", "workload")):
        groups = [*totals(rows, field).items(), ("total", Total.of(rows))]
        print()
        print_table(
            (title, ">ops", ">PyTorch ms", ">convtune ms", ">floor ms", ">ratio", ">over floor"),
            ([name, *cells(total)] for name, total in groups),
        )
    networks = totals(rows, "workload").values()
    _section(
        f"Geometric mean over {counted(len(networks), 'network')}: "
        f"{geometric_mean(total.ratio for total in networks):.2f}x PyTorch; the floor allows "
        f"{geometric_mean(total.torch_us / total.floor_us for total in networks):.2f}x"
    )


def _print_gaps(rows: Sequence[Row]) -> None:
    _section("Worst gaps to the floor:")
    _print_rows(sorted(rows, key=lambda row: row.count * (row.floor_us - row.time_us)))
    slower = {row.key: row for row in rows if is_slower(row)}.values()
    _section(f"Problems more than 3% and 1 us slower than PyTorch: {len(slower)}")
    if slower:
        _print_rows(sorted(slower, key=lambda row: row.torch_us / row.time_us))


def _print_rows(rows: Sequence[Row]) -> None:
    def cells(row: Row) -> list[object]:
        times = (f"{us:.1f}" for us in (row.torch_us, row.time_us, row.floor_us))
        return [row.key, row.count, *times, row.algorithm]

    columns = "problem", ">count", ">PyTorch us", ">convtune us", ">floor us", "algorithm"
    print_table(columns, map(cells, rows[:LISTED]))


def _print_regret(rows: Sequence[Row]) -> None:
    guessed = [(row, row.guess_us) for row in rows if row.guess_us]
    if not guessed:
        return
    each = {row.key: guess_us / row.time_us for row, guess_us in guessed}
    total = sum(row.count * us for row, us in guessed) / Total.of([r for r, _ in guessed]).time_us
    worst = max(each, key=each.__getitem__)
    _section(
        f"Regret, the guess's time over the winner's on {counted(len(each), 'problem')}: "
        f"{total:.2f}x in total, geometric mean {geometric_mean(each.values()):.2f}x, median "
        f"{median(each.values()):.2f}x, worst {each[worst]:.1f}x ({worst})"
    )
