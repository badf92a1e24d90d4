"""What effort=fast loses against full, on a sample of the problems of a `convtune bench` run.

    python benchmarks/pruning.py suite.json

Each problem is tuned anew with effort=full. Both winners are then built afresh and timed in turns.
A problem's chance of being drawn follows its share of its network's time, as does its weight in the
suite's mean.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from itertools import batched
from math import log
from pathlib import Path
from random import Random
from statistics import geometric_mean, median

from convkernels.devices import gpu_count, open_device
from convkernels.devices.base import Device, shuffled
from convkernels.form import Form
from convkernels.measure.tuner import Tuner
from convkernels.measure.verify import Verifier
from convkernels.problem import Problem
from convkernels.variant import Variant
from convtune.bench.sheet import Row, Sheet

TOGETHER, ROUNDS = 6, 41


def drawn(rows: Sequence[Row], count: int) -> list[Row]:
    """Each key has its own seed, so that slightly different times give the same sample."""
    totals, shares = Counter[str](), Counter[str]()
    for row in rows:
        totals[row.workload] += round(row.count * row.time_us)
    for row in rows:
        shares[row.key] += round(1e9 * row.count * row.time_us / totals[row.workload])
    keys = sorted(shares, key=lambda key: -log(Random(key).random()) / shares[key])
    by_key = {row.key: row for row in rows}
    return [by_key[key] for key in keys[:count]]


def full_winners(device: Device, forms: Sequence[Form]) -> dict[Form, Variant]:
    """The searches take turns, so that one's kernels compile while another has the device."""
    tunings, winners = {form: Tuner(device).tune(form, "full") for form in forms}, {}
    while tunings:
        for form, tuning in list(tunings.items()):
            try:
                next(tuning)
            except StopIteration as end:
                passed = (result for result in end.value if result.status == "ok")
                winners[form] = min(passed, key=lambda result: result.time_us).algorithm
                del tunings[form]
    return winners


def race(device: Device, form: Form, variants: Sequence[Variant]) -> list[float]:
    verifier = Verifier(device, form)
    entrants = [(verifier.runner(device.build(form, each)), list[float]()) for each in variants]
    for run, _ in entrants:
        run()
    for _ in range(ROUNDS):
        for run, times in shuffled(entrants):
            times.append(device.time(run).device_us)
    return [median(times) for _, times in entrants]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sheet", type=Path, help="the --json file of convtune bench")
    parser.add_argument("--sample", type=int, default=24, help="how many problems")
    options = parser.parse_args()
    rows, ratios = drawn(Sheet.read(options.sheet).rows, options.sample), []
    device = open_device("cuda" if gpu_count() else "cpu")
    print(f"{'problem':60}  fast us  full us  ratio")
    for some in batched(rows, TOGETHER):
        batch = [(row, Form.of(Problem.from_key(row.key))) for row in some]
        winners = full_winners(device, [form for _, form in batch])
        for row, form in batch:
            fast_us, full_us = race(device, form, [Variant.parse(row.algorithm), winners[form]])
            ratios.append(fast_us / full_us)
            print(f"{row.key:60} {fast_us:8.1f} {full_us:8.1f} {ratios[-1]:6.3f}  {winners[form]}")
        print(f"geometric mean of {len(ratios)}: {geometric_mean(ratios):.3f}", flush=True)


if __name__ == "__main__":
    main()
