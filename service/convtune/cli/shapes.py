"""How a command is told its problems: a file, a shipped network, a key, or options."""

import re
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from convtune.cli.options import Text, given, option
from convtune.terminal import note

if TYPE_CHECKING:
    from convkernels.problem import Problem
    from convtune.workloads import Workload

SOURCE_HELP = (
    "A workload JSON, CSV, ONNX or benchdnn file (- for standard input), "
    "a shipped network such as resnet50, or a problem's key."
)
Source = Annotated[Text, typer.Argument(metavar="SOURCE", help=SOURCE_HELP, show_default=False)]
Key = Annotated[
    Text,
    typer.Argument(
        metavar="KEY", help="A problem's key, or a file that holds one problem.", show_default=False
    ),
]


def _field(metavar: str, help: str, *names: str) -> Any:
    return option("Problem", metavar, help, *names)


def is_key(source: str) -> bool:
    return re.match(r"\w+\.\w+\.\w+\.i\d+x\d", source) is not None


@dataclass(frozen=True)
class Shape:
    """With a file, only the first five apply, and only to what the file leaves out."""

    dtype: Annotated[Text, _field("NAME", "float32 (default), float16, bfloat16 or int8.")] = None
    layout: Annotated[Text, _field("NAME", "nchw (default), nhwc or nchw4.")] = None
    op: Annotated[Text, _field("NAME", "forward, dgrad, wgrad or all.")] = None
    compute: Annotated[Text, _field("NAME", "tf32 or float16 permits that precision.")] = None
    batch: Annotated[int | None, _field("N", "Where an ONNX or benchdnn file leaves it open.")] = (
        None
    )
    input: Annotated[Text, _field("NxCxHxW", "In this order, whatever the layout.")] = None
    filter: Annotated[Text, _field("KxCxRxS", "C is the channels of one group.")] = None
    stride: Annotated[Text, _field("N,...", "One number, or one an axis.")] = None
    padding: Annotated[Text, _field("N,...", "Also before:after, same or valid.")] = None
    dilation: Annotated[Text, _field("N,...", "1 is dense.")] = None
    groups: Annotated[Text, _field("N", "Divides C and K.")] = None
    transposed: Annotated[bool | None, _field("", "As in PyTorch.", "--transposed")] = None
    output_padding: Annotated[Text, _field("N,...", "For --transposed.")] = None
    bias: Annotated[bool | None, _field("", "Add one value a channel.", "--bias")] = None
    full_bias: Annotated[
        bool | None, _field("", "Add a bias of the output's shape.", "--full-bias")
    ] = None
    residual: Annotated[bool | None, _field("", "Add a residual tensor.", "--residual")] = None
    activation: Annotated[Text, _field("NAME", "relu, sigmoid, tanh, elu, h_swish or silu.")] = None
    bias_dtype: Annotated[Text, _field("NAME", "The dtype, or float32.")] = None
    output_dtype: Annotated[Text, _field("NAME", "The dtype, float32, or int32 from int8.")] = None
    kind: Annotated[Text, _field("NAME", "convolution (default) or inner_product.")] = None
    mode: Annotated[Text, _field("NAME", "convolution flips the filter.")] = None

    def workload(self, source: str | None) -> "Workload":
        """Options change a key's fields, and fill in a file's."""
        from convkernels import key
        from convkernels.errors import InvalidProblem
        from convtune.workloads import Defaults, expand

        fields = given(self)
        if fields.pop("full_bias", False):
            fields["bias"] = "full"
        if source is None and not self.input:
            raise InvalidProblem(
                "problem", "give a file, a network, a key, or --input and --filter"
            )
        if source is None or is_key(source):
            if self.batch is not None:
                raise InvalidProblem("--batch", "applies only to an ONNX or benchdnn file")
            return expand((key.read(source) if source else {}) | fields)

        from convtune.workloads import files

        defaults = Defaults.parse({name: fields.pop(name, None) for name in Defaults.model_fields})
        if unused := sorted(fields.keys() - {"batch"}):
            flag = "--" + unused[0].replace("_", "-")
            raise InvalidProblem(flag, "describes one problem, so it cannot go with a file")
        if source == "-":
            workload = files.read("stdin", sys.stdin.buffer.read(), defaults, self.batch)
        else:
            workload = files.load(source, defaults, self.batch)
        if self.batch and all(problem.input[0] != self.batch for problem in workload.problems):
            note(f"no layer has batch {self.batch}: --batch sets only what {source} leaves open")
        return workload

    def without_any_layout(self) -> "tuple[Shape, bool]":
        """`--layout any` asks about both plain layouts, and is no layout itself."""
        asked = (self.layout or "").lower() == "any"
        return replace(self, layout=None) if asked else self, asked

    def problem(self, source: str | None) -> "Problem":
        from convkernels.errors import InvalidProblem

        problems = self.workload(source).problems
        if len(problems) > 1:
            raise InvalidProblem("problem", f"this command takes one, not {len(problems)}")
        return problems[0]
