"""The groups of options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

if TYPE_CHECKING:
    from convtune import client


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """For Typer: a parameter whose type is a dataclass becomes one option for each field."""
    declared = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(parameter.annotation).parameters
        for name, parameter in declared.items()
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)
    }
    flat = [
        member.replace(kind=member.KEYWORD_ONLY)
        for name, parameter in declared.items()
        for member in groups.get(name, {name: parameter}).values()
    ]

    def call(**values: Any) -> None:
        built = {
            name: declared[name].annotation(**{field: values.pop(field) for field in fields})
            for name, fields in groups.items()
        }
        command(**values, **built)

    call.__doc__ = command.__doc__
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return call


def option(panel: str, metavar: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=help, rich_help_panel=panel, show_default=False, **more
    )


def given(group: Any) -> dict[str, Any]:
    """The options of a group that were on the command line."""
    return {name: value for name, value in asdict(group).items() if value is not None}


Text = str | None
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Device = Annotated[
    Text, option("Service", "ID", "Needless while the service knows one.", envvar="CONVTUNE_DEVICE")
]
Database = Annotated[
    Text,
    typer.Option(
        metavar="URL",
        help="sqlite:///FILE or postgresql://USER@HOST/NAME; CONVTUNE_DATABASE. "
        "By default, SQLite in your data folder.",
    ),
]


@dataclass(frozen=True)
class Service:
    server: Annotated[
        Text,
        option(
            "Service",
            "URL",
            "By default http://127.0.0.1:8000. A token is read from CONVTUNE_TOKEN.",
            envvar="CONVTUNE_SERVER",
        ),
    ] = None
    json: Json = False

    def client(self) -> "client.Client":
        from convtune.client import Client

        return Client(self.server)


@dataclass(frozen=True)
class Where:
    device: Device = None
    versions: Annotated[
        Text, option("Service", "NAME:VERSION,...", "The libraries that you have: cudnn:91900.")
    ] = None

    def keywords(self) -> "client.Where":
        return cast("client.Where", given(self))


@dataclass(frozen=True)
class Wishes(Where):
    require: Annotated[
        list[str] | None, option("Constraints", "ATTRIBUTES", "Such as reproducible.")
    ] = None
    exclude: Annotated[
        list[str] | None, option("Constraints", "ATTRIBUTES", "Such as naive,spreads_nonfinite.")
    ] = None
    workspace_limit: Annotated[Text, option("Constraints", "SIZE", "Such as 0 or 64MiB.")] = None
    max_error: Annotated[
        float | None, option("Constraints", "RATIO", "Largest error over the reference's RMS.")
    ] = None
    shared_batch: Annotated[
        int | None, option("Constraints", "N", "Answer from the tuning at this batch size.")
    ] = None

    def keywords(self) -> "client.Wishes":
        lists = {"require": ",".join(self.require or ()), "exclude": ",".join(self.exclude or ())}
        return cast("client.Wishes", given(self) | lists)
