"""What bounds the winners of a `convtune bench` run, by Nsight Compute's counters.

    python benchmarks/bounds.py suite.json --family pointwise

Each winner runs once with a cold cache. The table gives how busy memory, the caches and the tensor
cores were while its kernels ran, as shares of their peaks. `ncu` must be on the PATH.
"""

import argparse
import csv
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import NamedTemporaryFile

from cupy.cuda import nvtx

from convkernels.devices import open_device
from convkernels.form import Form
from convkernels.measure.verify import Verifier
from convkernels.problem import Problem
from convkernels.variant import Variant
from convtune.bench.sheet import Row, Sheet

DURATION = "gpu__time_duration.sum"
UNITS = {
    title: f"{counter}.avg.pct_of_peak_sustained_elapsed"
    for title, counter in {
        "memory": "dram__throughput",
        "L2": "lts__throughput",
        "L1": "l1tex__throughput",
        "tensor": "sm__pipe_tensor_cycles_active",
    }.items()
}
COUNTERS = DURATION, *UNITS.values()


def run_each(rows: list[Row]) -> None:
    device = open_device("cuda")
    for index, row in enumerate(rows):
        form = Form.of(Problem.from_key(row.key))
        run = Verifier(device, form).runner(device.build(form, Variant.parse(row.algorithm)))
        nvtx.RangePush(f"winner{index}")
        run()
        nvtx.RangePop()
        device.synchronize()


def profiled_kernels() -> dict[int, list[dict[str, float]]]:
    """The counters of each winner's kernels, from a run of this command under ncu."""
    with NamedTemporaryFile("r") as log:
        ncu = (
            "ncu --clock-control none --nvtx --nvtx-include regex:winner.*/ --print-nvtx-rename "
            f"kernel --csv --page raw --print-units base --log-file {log.name} "
            f"--metrics {','.join(COUNTERS)}"
        )
        subprocess.run([*ncu.split(), sys.executable, *sys.argv, "--run"], check=True)
        _units, *records = csv.DictReader(line for line in log if line.startswith('"'))
    kernels = defaultdict(list)
    for record in records:
        index = int(record["Kernel Name"].partition("/")[0].removeprefix("winner"))
        kernels[index].append({name: float(record[name].replace(",", "")) for name in COUNTERS})
    return kernels


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sheet", type=Path, help="the --json file of convtune bench")
    parser.add_argument("--family", nargs="+", required=True)
    parser.add_argument("--top", type=int, default=40, help="the costliest problems of each")
    parser.add_argument("--run", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    by_key, weights = {}, defaultdict[str, Counter[str]](Counter)
    for row in Sheet.read(options.sheet).rows:
        by_key[row.key] = row
        weights[row.family][row.key] += round(row.count * row.time_us)
    rows = [by_key[key] for f in options.family for key, _ in weights[f].most_common(options.top)]
    if options.run:
        run_each(rows)
        return
    print(f"{'problem':60}  total us       us kernels us", *(f"{u:>7}" for u in UNITS))
    for index, kernels in profiled_kernels().items():
        row, busy_ns = rows[index], sum(kernel[DURATION] for kernel in kernels)
        shares = (
            sum(kernel[DURATION] * kernel[unit] for kernel in kernels) / busy_ns
            for unit in UNITS.values()
        )
        times = f"{weights[row.family][row.key]:9} {row.time_us:8.1f} {busy_ns / 1e3:10.1f}"
        print(f"{row.key:60} {times}", *(f"{share:6.0f}%" for share in shares))


if __name__ == "__main__":
    main()
