"""`convtune run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from convtune.cli.options import Service, Text, Wishes
from convtune.cli.shapes import Key, Shape
from convtune.terminal import duration, print_json, print_table, say, size

if TYPE_CHECKING:
    from convkernels.arrays import Array
    from convkernels.problem import Problem

MAX_RANDOM_BYTES = 4 * 2**30


def run(
    *,
    key: Key = None,
    tensors: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The inputs by name, in the layout's axis order: .safetensors, .npz or .json. "
            "Random if left out.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="For the results: .safetensors or .json."
        ),
    ] = None,
    algorithm: Annotated[
        Text, typer.Option(metavar="NAME", help="As `results` prints it. By default, the best.")
    ] = None,
    scales: Annotated[
        Text, typer.Option(metavar="NAME:VALUE,...", help="For input, filter, residual, output.")
    ] = None,
    shape: Shape,
    wishes: Wishes,
    service: Service,
) -> None:
    """Compute a problem on a worker.

    With --json and no --output, the results are printed as nested lists.

    Examples:
      convtune run --input 8x64x56x56 --filter 64x64x3x3 --padding 1
      convtune run fwd.f32.nchw.i1x3x8x8.f4x3x3x3 --tensors in.npz -o out.safetensors
    """
    from convkernels.errors import InvalidProblem
    from convtune import tensor_files
    from convtune.tensors import as_lists

    problem = shape.problem(key)
    if output and output.suffix.lower() not in (".safetensors", ".json"):
        raise InvalidProblem("--output", "must end in .safetensors or .json")
    inputs = tensor_files.read(tensors) if tensors else _random_inputs(problem)
    with service.client() as client:
        result = client.run(
            problem, inputs, algorithm=algorithm, scales=scales, **wishes.keywords()
        )
    if output:
        tensor_files.write(output, result.tensors)
    if service.json:
        listed = {} if output else {"tensors": as_lists(result.tensors)}
        print_json({**listed, "algorithm": result.algorithm, "time_us": result.time_us})
        return
    say(f"{result.algorithm} took {duration(result.time_us)}")
    rows = [
        (name, "x".join(map(str, array.shape)), array.dtype, output)
        for name, array in result.tensors.items()
    ]
    print_table(("tensor", "shape", "dtype", "written to"), rows)


def _random_inputs(problem: "Problem") -> "dict[str, Array]":
    import numpy as np

    from convkernels.errors import InvalidProblem
    from convtune.tensors import nbytes

    if (count := nbytes(problem, problem.inputs | problem.outputs)) > MAX_RANDOM_BYTES:
        cause = f"its tensors take {size(count)}; random ones may take {size(MAX_RANDOM_BYTES)}"
        raise InvalidProblem("problem", cause)
    random = np.random.default_rng(0)
    return {
        name: random.integers(-3, 4, problem.stored_shape(name), np.int8) for name in problem.inputs
    }
