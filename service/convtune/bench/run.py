"""The two phases of a benchmark. Tuning ends before timing starts: they cannot share the GPU."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from itertools import batched
from pathlib import Path
from time import perf_counter

from convkernels.algorithms.contract import Effort
from convkernels.devices import gpu_count
from convkernels.devices.base import Device
from convkernels.errors import ConvtuneError, InvalidProblem, Unavailable
from convkernels.problem import Problem
from convtune import runtime
from convtune.bench.cases import Case
from convtune.bench.own_server import own_server
from convtune.bench.sheet import Measurement, Row, Sheet
from convtune.client import Client
from convtune.progress import follow
from convtune.terminal import progress
from convtune.workloads.model import MAX_LAYERS


def run(
    cases: Sequence[Case],
    sheet: Sheet,
    path: Path | None,
    effort: Effort,
    regret: bool,
    server: str | None,
    database: str | None,
) -> None:
    """Add the rows that `sheet` lacks, writing it to `path` after each problem."""
    by_key: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        by_key[case.problem.key].append(case)
    known: dict[str, Measurement] = {
        row.key: row for row in sheet.rows if row.guess_us or not regret
    }
    for key in by_key.keys() & known.keys():
        _add_rows(sheet, by_key[key], known[key])
    # What failed before goes last: it may take the CUDA context with it again.
    keys = sorted(by_key, key=sheet.failures.__contains__)
    missing = {key: by_key[key][0].problem for key in keys if key not in known}
    sheet.write(path)

    if untuned := [problem for key, problem in missing.items() if key not in sheet.untimed]:
        starting = nullcontext(Client(server)) if server else own_server(database, _load)
        with starting as client:
            _tune(client, _device(sheet), untuned, effort, sheet)
            sheet.write(path)
    if not (ready := [key for key in missing if key in sheet.untimed]):
        return

    from convtune.bench.timing import measure

    device = _device(sheet)
    runtime.compile_ahead(device, [(missing[key], sheet.untimed[key].algorithm) for key in ready])
    with progress() as bar:
        for key in bar.track(ready, description="Timing beside PyTorch"):
            winner = sheet.untimed.pop(key)
            try:
                measurement, search_s = measure(missing[key], winner, device, regret)
            except (ConvtuneError, RuntimeError) as error:
                sheet.failures[key] = f"{winner.algorithm}: {error}".partition("\n")[0]
            else:
                sheet.torch_tune_seconds += search_s
                _add_rows(sheet, by_key[key], measurement)
            sheet.write(path)
            device.synchronize()  # After a kernel's fault, this ends the run.


def _load() -> None:
    import_module("convtune.bench.timing")


def _device(sheet: Sheet) -> Device:
    import torch  # Before the device opens, so that PyTorch's cuDNN is the one that gets loaded.

    if gpu_count() and not torch.cuda.is_available():
        raise ConvtuneError("this PyTorch cannot use the GPU: install a CUDA build")
    device = runtime.local_device("cuda" if gpu_count() else "cpu")
    if sheet.rows and sheet.device != device.target.id:
        raise InvalidProblem("json", f"was measured on {sheet.device}: give another file")
    sheet.device, sheet.torch = device.target.id, torch.__version__
    return device


def _tune(
    client: Client, device: Device, problems: Sequence[Problem], effort: Effort, sheet: Sheet
) -> None:
    from convtune.torch.calls import geometry_for

    comparable = []
    for problem in problems:
        sheet.failures.pop(problem.key, None)
        try:
            geometry_for(problem)
            comparable.append(problem)
        except Unavailable as reason:
            sheet.skipped[problem.key] = str(reason)
    target = device.target
    for batch in batched(comparable, MAX_LAYERS):
        start = perf_counter()
        job = follow(client, client.tune(batch, device=target.id, effort=effort), "the workloads")
        sheet.tune_seconds += perf_counter() - start
        reasons = {failure.key: failure.reason for failure in job.failures}
        answers = client.best_many(batch, device=target.id, versions=target.versions)
        for problem, answer in zip(batch, answers, strict=True):
            if isinstance(answer, ConvtuneError):
                sheet.failures[problem.key] = reasons.get(problem.key, str(answer))
            elif answer.source == "heuristic":
                sheet.failures[problem.key] = reasons.get(problem.key, "has no measured answer")
            else:
                sheet.untimed[problem.key] = runtime.description(answer)


def _add_rows(sheet: Sheet, cases: Sequence[Case], measurement: Measurement) -> None:
    figures = measurement.model_dump(include=set(Measurement.model_fields))
    places = {(case.workload, case.layer, case.problem.op) for case in cases}
    sheet.rows = [row for row in sheet.rows if (row.workload, row.layer, row.op) not in places]
    for workload, layer, family, count, problem in cases:
        place = {"workload": workload, "layer": layer, "family": family, "count": count}
        sheet.rows.append(
            Row.model_validate({**place, **figures, "op": problem.op, "key": problem.key})
        )
