"""The options of `convtune bench`. Every `convtune --help` imports this, so it stays light."""

import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Exit, Option


def bench(
    workloads: Annotated[
        list[str] | None,
        Argument(help="Files or shipped networks; left out, every shipped network."),
    ] = None,
    dtype: Annotated[str, Option(help="For layers that name none.")] = "bfloat16",
    layout: Annotated[
        str, Option(help="For layers that name none. 1D layers always run channels-first.")
    ] = "channels_last",
    compute: Annotated[str, Option(help="tf32 permits TF32 on both sides.")] = "float32",
    bias: Annotated[bool, Option("--bias", help="Give every layer a bias.")] = False,
    op: Annotated[list[str] | None, Option(help="Only this op. Repeatable.")] = None,
    family: Annotated[
        list[str] | None,
        Option(help="Only this family: 'depthwise 3D', depthwise, grouped, ... Repeatable."),
    ] = None,
    sample: Annotated[
        int | None, Option(min=1, metavar="N", help="Only N layers, the same ones each time.")
    ] = None,
    effort: Annotated[Literal["fast", "full"], Option(help="Of the tuning.")] = "fast",
    regret: Annotated[
        bool, Option("--regret", help="Also time the rule-based guess against the winner.")
    ] = False,
    json: Annotated[
        Path | None,
        Option(dir_okay=False, metavar="FILE", help="Write rows here, and resume from it."),
    ] = None,
    summary: Annotated[
        bool, Option("--summary", help="Only print the summary of the --json file.")
    ] = False,
    server: Annotated[
        str | None, Option(metavar="URL", help="Tune on a running service, not on a new one.")
    ] = None,
    database: Annotated[
        str | None, Option(metavar="URL", help="Keep the tuning here, not in a temporary database.")
    ] = None,
) -> None:
    """Tune workloads, then time each winner beside PyTorch with cudnn.benchmark=True.

    Leave the GPU to it. It exits with 1 if a problem has no answer or disagrees with PyTorch.

    Examples:
        convtune bench resnet50 convnext_tiny
        convtune bench --family depthwise --layout NCHW --json depthwise.json
        convtune bench --summary --json depthwise.json
    """
    from convkernels.errors import ConvtuneError
    from convtune.bench.cases import select
    from convtune.bench.sheet import Sheet
    from convtune.bench.summary import print_summary
    from convtune.workloads import Defaults

    if server and database:
        raise BadParameter("a running service has its own database", param_hint="--database")
    if summary:
        if json is None:
            raise BadParameter("needs --json FILE", param_hint="--summary")
        print_summary(Sheet.read(json))
        return
    defaults = Defaults.parse({"dtype": dtype, "layout": layout, "compute": compute})
    cases = select(workloads or [], defaults, bias, op or [], family or [], sample)
    settings = defaults.model_dump(exclude_none=True) | {"bias": bias, "effort": effort}
    sheet = Sheet.resume(json, settings)
    if find_spec("torch") is None:
        raise ConvtuneError("bench compares with PyTorch: pip install torch")

    from convtune.bench.run import run

    # Unwind, so that its own server stops too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run(cases, sheet, json, effort, regret, server, database)
    print_summary(sheet)
    if sheet.failures:
        raise Exit(1)
