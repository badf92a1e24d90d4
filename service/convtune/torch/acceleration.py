"""accelerate: trace, tune, decide on the first rank, and patch the model on all."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from math import inf
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from convkernels.errors import DeviceError, InvalidProblem
from convkernels.problem import Problem
from convtune.client import Client
from convtune.json_files import read_json, write_json
from convtune.schemas.requests import Wishes
from convtune.terminal import note
from convtune.torch import calls, intercept, ops
from convtune.torch.backlog import Backlog
from convtune.torch.decision import PRICES, Verdict
from convtune.torch.layer import Counts
from convtune.torch.planner import Planner
from convtune.torch.plans import Entry, Mode, Plans
from convtune.torch.ranks import Ranks
from convtune.torch.report import Line, Report
from convtune.torch.router import Router
from convtune.torch.service import BACKGROUND_PRIORITY, Service
from convtune.torch.slack import measure_slack_us
from convtune.torch.trace import Trace, trace, unwrapped

# What a function mode adds to each of PyTorch's functions that runs under it.
MODE_TAX_US = 4.0
# With this much slack for each call, the microseconds of watching it for unseen shapes are free.
AMPLE_US = 100.0

log = logging.getLogger(__name__)


def accelerate(
    model: nn.Module,
    example_input: object,
    server: str | Client | None = None,
    *,
    plans: str | os.PathLike[str] | None = None,
    mode: Mode | None = None,
    budget_s: float = 300,
    workspace_limit: int | str = "1GiB",
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Report:
    """Run the model's convolutions on the fastest plans from now on.

    Call it as a step would run: on the device, in its layout, in training mode, under autocast.
    In a distributed job every rank of `group` calls it.

    Args:
        example_input: the model's argument, a tuple or dict of its arguments, or a function that
            runs the model.
        server: a URL or a Client; CONVTUNE_SERVER by default.
        plans: a file that is read if it exists, and kept up to date while there is a server.
        mode: how the step will run, which decides what a plan has to beat: `eager` (the default,
            or the file's), `compile` or `graph`. `always` takes every plan.
        budget_s: how long to wait for tuning. What is left over is tuned for the next run.
    """
    limit = Wishes.parse({"workspace_limit": workspace_limit}).workspace_limit
    if limit is None:
        raise InvalidProblem("workspace_limit", "must be a size such as 0 or '64MiB'")
    if mode not in (None, *get_args(Mode)):
        raise InvalidProblem("mode", f"{mode!r:.40} is not one of {', '.join(get_args(Mode))}")
    if not budget_s >= 0:
        raise InvalidProblem("budget_s", "must not be negative")
    model = unwrapped(model)
    intercept.unpatch(model)
    if os.getenv("CONVTUNE_DISABLE", "").strip().lower() not in ("", "0", "false", "no"):
        return Report(off="CONVTUNE_DISABLE is set")
    place, path = _place(model, example_input), Path(plans) if plans else None
    ranks = Ranks(group, place)
    planner, off = _planner(place, limit)
    offs = ranks.gather(off)
    if (off := ranks.from_first(lambda: next(filter(None, offs), None))) or planner is None:
        log.warning("convtune is off: %s", off)
        return Report(off=off)

    saved = ranks.from_first(lambda: _read(path))
    book = saved or planner.empty()
    book.mode = mode or book.mode
    early = Router(place, planner.layers(book, {}, PRICES[0], Counts())[0], Counts(), book.entries)
    found = trace(model, example_input, place, early)
    planner.builder.under_autocast = found.casts
    shares = ranks.gather((_wanted(found), _route_costs(model, found)))
    service = None
    if server or os.getenv("CONVTUNE_SERVER") or not saved:
        client = server if isinstance(server, Client) else Client(server)
        service = Service(client, planner.target, limit, planner.deterministic)

    slack_us = None
    # All ranks run the passes, since a model may hold collectives.
    is_new = bool(service) and place.type == "cuda" and planner.times_the_host(book)
    if ranks.from_first(lambda: is_new):
        trains = any(len(site.ops) > 1 for site in found.sites)
        slack_us = measure_slack_us(model, example_input, place, trains)

    def settle() -> tuple[Plans, dict[str, float], float]:
        wanted: Counter[str] = sum((own for own, _ in shares), Counter())
        complete = planner.complete(book, wanted, service, budget_s)
        complete.slack_us = complete.slack_us if slack_us is None else slack_us
        if path and service:
            _write(path, complete, {})
        route_us = {key: us for _, own in reversed(shares) for key, us in own.items()}
        return complete, route_us, planner.price(complete, route_us, shares[0][0])

    book, route_us, price = ranks.from_first(settle)

    def pass_on(unseen: list[Problem]) -> None:
        if service and ranks.is_first:
            if path:
                _write(path, book, backlog.problems)
            service.submit(unseen, BACKGROUND_PRIORITY)

    counts, backlog = Counts(), Backlog(pass_on, len(book.entries))
    layers, verdicts = planner.layers(book, route_us, price, counts)
    strided = [site.problem.key for site in found.sites if site.problem and site.strided]
    router = Router(place, layers, counts, book.entries, strided, backlog.add)
    spare_us = book.slack_us if book.mode == "eager" and book.slack_us is not None else inf
    _patch(model, found, router, price > PRICES[0] or spare_us < AMPLE_US * found.sites.total())
    report = Report(
        tuple(_lines(found, book, verdicts)),
        planner.target.id,
        book.mode,
        _counts=counts,
        _save=lambda to: _write(to, book, backlog.problems),
        _remove=partial(intercept.unpatch, model),
    )
    if ranks.is_first:
        note(report.summary)
    return report


def _place(model: nn.Module, example: object) -> torch.device:
    """The device of the model's first weights that are off the CPU, or else of its input."""
    given = (leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor))
    devices = (tensor.device for tensor in chain(model.parameters(), model.buffers(), given))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _planner(place: torch.device, limit: int) -> tuple[Planner | None, str | None]:
    if place.type not in ("cpu", "cuda") or torch.version.hip:
        return None, f"the model is on {place}, which is neither an NVIDIA GPU nor the CPU"
    try:
        return Planner(place, limit), None
    except DeviceError as error:
        return None, str(error)


def _read(path: Path | None) -> Plans | None:
    return read_json(path, Plans, "a plan file") if path and path.exists() else None


def _write(path: Path, plans: Plans, unseen: Mapping[str, Problem]) -> None:
    later = dict.fromkeys(list(unseen), Entry(reason="unseen shape", pending=True))
    whole = plans.model_copy(update={"entries": plans.entries | later})
    write_json(path, {"version": plans.version, **whole.model_dump(mode="json", exclude_none=True)})


def _wanted(found: Trace) -> Counter[str]:
    wanted: Counter[str] = Counter()
    for entry in found.workload().entries:
        wanted[entry.problem.key] += entry.count
    return wanted


def _route_costs(model: nn.Module, found: Trace) -> dict[str, float]:
    """For each layer that needs a function mode, its share of that mode's tax."""
    sharers: Counter[str] = Counter()
    for site, count in found.sites.items():
        sharers[site.module] += count
    costs: dict[str, float] = {}
    for site in found.sites:
        if site.problem and not intercept.is_stock(model.get_submodule(site.module)):
            share_us = MODE_TAX_US * found.functions[site.module] / sharers[site.module]
            costs[site.problem.key] = max(share_us, costs.get(site.problem.key, 0))
    return costs


def _patch(model: nn.Module, found: Trace, router: Router, thrifty: bool) -> None:
    """If `thrifty`, the layers that PyTorch keeps, the first aside, are not even watched until
    some layer meets an unseen shape."""
    name = ops.register(router)
    problems: dict[str, list[Problem]] = defaultdict(list)
    for site in found.sites:
        problems[site.module] += [site.problem] if site.problem else []
    first = next((path for path in problems if intercept.is_stock(model.get_submodule(path))), None)
    for module_name, module in model.named_modules():
        own = problems.get(module_name, [])
        replaced = {problem.input for problem in own if problem.key in router.layers}
        if intercept.is_stock(module):
            kept = {problem.input for problem in own} - replaced
            patch = partial(intercept.patch_stock, module, router, name, kept)
            if thrifty and kept and not replaced and module_name != first:
                router.dormant.append(patch)
            else:
                patch()
        elif replaced:
            intercept.patch_caller(module, router, name)


def _lines(found: Trace, plans: Plans, verdicts: Mapping[str, Verdict]) -> Iterator[Line]:
    for site, count in found.sites.items():
        if site.problem is None:
            yield Line(site.module, "forward", None, count, site.reason)
            continue
        for op in site.ops:
            key = calls.with_op(site.problem, op).key
            entry, (reason, gain_us) = plans.entries[key], verdicts[key]
            answer = entry.answer
            yield Line(
                site.module,
                op,
                key,
                count,
                reason,
                algorithm=str(answer.algorithm) if answer else None,
                time_us=entry.time_us,
                pytorch_us=entry.pytorch_us,
                gain_us=gain_us,
                workspace_bytes=answer.workspace_bytes or 0 if answer else 0,
                version_cost_us=entry.version_cost_us,
            )
