"""`convtune pin` and `convtune ban`."""

from typing import TYPE_CHECKING, Annotated

import typer

from convtune.cli.options import Device, Service, Text, given
from convtune.cli.shapes import Key, Shape
from convtune.terminal import note, print_json, print_table

if TYPE_CHECKING:
    from convtune.schemas.responses import Ban, Pin

Reason = Annotated[Text, typer.Option(metavar="TEXT", help="A note for whoever comes after you.")]
Remove = Annotated[int | None, typer.Option(metavar="ID", help="Remove the one with this id.")]


def pin(
    *,
    key: Key = None,
    algorithm: Annotated[Text, typer.Option(metavar="NAME", help="As `results` prints it.")] = None,
    reason: Reason = None,
    remove: Remove = None,
    shape: Shape,
    device: Device = None,
    service: Service,
) -> None:
    """Fix the answer for a problem. Without arguments, list the pins.

    Examples:
      convtune pin fwd.f32.nchw.i1x3x8x8.f4x3x3x3 --algorithm naive
      convtune pin
      convtune pin --remove 1
    """
    adding = bool(key or algorithm or reason or given(shape))
    with service.client() as client:
        if remove is not None:
            _refuse_both(adding)
            client.unpin(remove)
            _show_removal("pin", remove, service.json)
        elif not adding:
            pins = client.pins(device)
            print_json({"pins": pins}) if service.json else _show_pins(pins)
        elif algorithm is None:
            raise typer.BadParameter("name the algorithm to pin", param_hint="--algorithm")
        else:
            added = client.pin(shape.problem(key), algorithm, device=device, reason=reason)
            print_json(added) if service.json else _show_pins([added])


def ban(
    *,
    algorithm: Annotated[
        Text,
        typer.Argument(
            metavar="ALGORITHM",
            help="A family, or one variant as `results` prints it.",
            show_default=False,
        ),
    ] = None,
    device: Annotated[Text, typer.Option(metavar="ID", help="By default, every device.")] = None,
    versions: Annotated[
        Text, typer.Option(metavar="NAME:VERSION,...", help="Only with these: cudnn:91900.")
    ] = None,
    reason: Reason = None,
    remove: Remove = None,
    service: Service,
) -> None:
    """Keep an algorithm out of every answer. Without arguments, list the bans.

    Examples:
      convtune ban fft --reason "too inexact for us"
      convtune ban
      convtune ban --remove 1
    """
    adding = bool(algorithm or versions or reason)
    with service.client() as client:
        if remove is not None:
            _refuse_both(adding)
            client.unban(remove)
            _show_removal("ban", remove, service.json)
        elif not adding:
            bans = client.bans(device)
            print_json({"bans": bans}) if service.json else _show_bans(bans)
        elif algorithm is None:
            raise typer.BadParameter("name the algorithm to ban", param_hint="ALGORITHM")
        else:
            added = client.ban(algorithm, device=device, versions=versions, reason=reason)
            print_json(added) if service.json else _show_bans([added])


def _refuse_both(adding: bool) -> None:
    if adding:
        raise typer.BadParameter("it takes only an id", param_hint="--remove")


def _show_removal(kind: str, id: int, as_json: bool) -> None:
    print_json({"removed": id}) if as_json else print(f"removed {kind} {id}")


def _show_pins(pins: "list[Pin]") -> None:
    rows = [(pin.id, pin.key, pin.device, pin.algorithm, pin.reason) for pin in pins]
    if not rows:
        note("no pins")
    print_table((">id", "problem", "device", "algorithm", "reason"), rows)


def _show_bans(bans: "list[Ban]") -> None:
    rows = [
        (
            ban.id,
            ban.algorithm or f"{ban.family} (every variant)",
            ban.device or "all",
            ",".join(f"{name}:{version}" for name, version in ban.versions.items()),
            ban.reason,
        )
        for ban in bans
    ]
    if not rows:
        note("no bans")
    print_table((">id", "algorithm", "device", "versions", "reason"), rows)
