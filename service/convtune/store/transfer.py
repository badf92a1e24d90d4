"""Moves results, pins and bans between databases."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO

import sqlalchemy as sa

from convkernels.choose import Ban
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.result import Result
from convtune.store import export_format as lines
from convtune.store.database import Database, Row, upsert
from convtune.store.fleet import read_platforms, write_platform
from convtune.store.records import Merged, platform_id
from convtune.store.results import (
    elect,
    identity,
    list_problems,
    note_tuning,
    result_row,
    stored_results,
    touch_form,
)
from convtune.store.rules import Rules, write_ban, write_pin
from convtune.store.tables import forms, pins, platforms, problems, results, tunings

_FORMS_A_READ = 50
_LINES_A_WRITE = 20


class Transfer:
    def __init__(self, database: Database) -> None:
        self._database = database

    def export(self) -> Iterator[bytes]:
        """The file in pieces. No connection is held between two, so a slow reader costs nothing."""
        described: set[str] = set()
        head, after = lines.HEADER, 0
        while True:
            with self._database.read() as connection:
                page = forms.select().where(forms.c.id > after).order_by(forms.c.id)
                rows = connection.execute(page.limit(_FORMS_A_READ)).all()
                body = b"".join(map(lines.write_line, _form_lines(connection, rows)))
                # Read last, so as to include a platform that appeared during the export.
                for platform in read_platforms(connection):
                    if platform.id not in described:
                        described.add(platform.id)
                        head += lines.write_line(
                            lines.DeviceLine(
                                type="device",
                                target=platform.target,
                                started_at=platform.started_at,
                            )
                        )
            yield head + body
            if not rows:
                break
            head, after = b"", rows[-1].id
        yield from self._export_rules()

    def merge(self, file: IO[bytes]) -> Merged:
        """Of two results for one variant, or two pins on one form, the later stays, or a `wrong`.

        The whole file is checked before anything changes. It is then merged in short transactions,
        and merging it again after an interruption completes it.
        """
        for _ in lines.read_lines(file):
            pass
        counts = Counter[str]()
        read = lines.read_lines(file)
        while batch := list(islice(read, _LINES_A_WRITE)):
            with self._database.write() as connection:
                for line in batch:
                    counts[line.type] += _merge(connection, line)
        return Merged(counts["form"], counts["pin"], counts["ban"])

    def _export_rules(self) -> Iterator[bytes]:
        rules, after = Rules(self._database), 0
        while page := rules.pins(after=after):
            after = page[-1].id
            for pin in page:
                fields = {name: value for name, value in vars(pin).items() if name != "id"}
                yield lines.write_line(lines.PinLine(type="pin", **fields))
        for stored in rules.bans():
            yield lines.write_line(
                lines.BanLine(
                    type="ban",
                    device=stored.device,
                    family=stored.ban.family,
                    algorithm=stored.ban.variant,
                    versions=dict(stored.ban.versions),
                    reason=stored.reason,
                    created_at=stored.created_at,
                )
            )


def _form_lines(connection: sa.Connection, rows: Sequence[Row]) -> Iterator[lines.FormLine]:
    def by_form(table: sa.Table) -> dict[int, list[Row]]:
        grouped = defaultdict(list)
        query = table.select().where(table.c.form_id.in_([row.id for row in rows]))
        for row in connection.execute(query.order_by(*table.primary_key)):
            grouped[row.form_id].append(row)
        return grouped

    # Tunings first: one that ends meanwhile is then exported without its claim to be complete.
    tuned, measured, aliases = by_form(tunings), by_form(results), by_form(problems)
    for form in rows:
        if measured[form.id]:
            yield lines.FormLine(
                type="form",
                device=form.device,
                problems=[alias.key for alias in aliases[form.id]],
                tunings=[
                    lines.Tuning(
                        platform=t.platform,
                        effort="full" if t.full else "fast",
                        tuned_at=t.tuned_at,
                    )
                    for t in tuned[form.id]
                ],
                results=[
                    lines.Measured(
                        result=Result.model_validate_json(r.body), measured_at=r.measured_at
                    )
                    for r in measured[form.id]
                ],
            )


def _merge(connection: sa.Connection, line: lines.Line) -> int:
    """Returns how many rows were added or replaced."""
    match line:
        case lines.DeviceLine():
            if connection.execute(
                platforms.select().filter_by(id=platform_id(line.target))
            ).first():
                return 0
            write_platform(connection, line.target, line.started_at)
            return 1
        case lines.FormLine():
            return _merge_form(connection, line)
        case lines.PinLine():
            problem = Problem.from_key(line.key)
            ours = pins.select().filter_by(device=line.device, form=Form.of(problem).key)
            if connection.execute(ours.where(pins.c.created_at >= line.created_at)).first():
                return 0
            write_pin(
                connection, line.device, problem, line.algorithm, line.reason, line.created_at
            )
            return 1
        case lines.BanLine():
            ban = Ban(line.family, line.algorithm, line.versions)
            return write_ban(connection, line.device, ban, line.reason, line.created_at)[1]


def _merge_form(connection: sa.Connection, line: lines.FormLine) -> int:
    aliases = [Problem.from_key(key) for key in line.problems]
    form_id = touch_form(connection, line.device, aliases[0])
    standing = {
        row.identity: _standing(Result.model_validate_json(row.body), row.measured_at)
        for row in connection.execute(results.select().filter_by(form_id=form_id))
    }
    newer = {}
    for measured in line.results:
        name, theirs = identity(measured.result), _standing(measured.result, measured.measured_at)
        if name not in standing or theirs > standing[name]:
            newer[name] = result_row(form_id, measured.result, measured.measured_at)
            standing[name] = theirs
    upsert(connection, results, list(newer.values()))
    for tuning in line.tunings:
        note_tuning(connection, form_id, tuning.platform, tuning.effort == "full", tuning.tuned_at)
    list_problems(connection, line.device, dict.fromkeys(aliases, form_id))
    elect(connection, form_id, Form.of(aliases[0]), stored_results(connection, form_id))
    return len(newer)


def _standing(result: Result, measured_at: float) -> tuple[bool, float]:
    """A fault may show only now and then, so passing elsewhere does not clear a wrong variant."""
    return result.status == "wrong", measured_at
