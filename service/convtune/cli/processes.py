"""`convtune serve` and `convtune worker`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from convtune.cli.options import Database

if TYPE_CHECKING:
    from convtune.settings import Settings


def settings_with(**options: Any) -> "Settings":
    """The options that were given, over the CONVTUNE_* variables."""
    from pydantic import ValidationError

    from convkernels.errors import InvalidProblem
    from convtune.settings import Settings

    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        bad = InvalidProblem.of(error)
        given = options.get(bad.field) is not None
        name = f"--{bad.field}" if given else f"CONVTUNE_{bad.field.upper()}"
        raise InvalidProblem(name, bad.cause) from None


def serve(
    host: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="127.0.0.1 by default; CONVTUNE_HOST. Any other needs CONVTUNE_TOKEN.",
        ),
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", help="8000 by default; CONVTUNE_PORT.")
    ] = None,
    database: Database = None,
    no_worker: Annotated[
        bool, typer.Option("--no-worker", help="Only the front end; CONVTUNE_NO_WORKER.")
    ] = False,
) -> None:
    """Serve the API and the dashboard, with a worker for each GPU.

    Without a GPU, one worker runs on the CPU.

    Examples:
      convtune serve
      convtune serve --no-worker --database postgresql://convtune@db/convtune
    """
    settings = settings_with(host=host, port=port, database=database, no_worker=no_worker or None)
    from convtune.serve import serve

    serve(settings)


def worker(
    database: Database = None,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Where front ends reach it for /run; CONVTUNE_WORKER_HOST. 127.0.0.1 by default.",
        ),
    ] = None,
) -> None:
    """Tune and run problems for the front ends that share a database.

    Examples:
      convtune worker --database postgresql://convtune@db/convtune --host 0.0.0.0
    """
    settings = settings_with(database=database, worker_host=host)
    from convtune.worker import work

    work(settings)
