"""Results, and the copies of each form's winner that keep lookups and listings quick."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from convkernels.algorithms.contract import Effort
from convkernels.choose import Constraints, choose
from convkernels.errors import Refusal
from convkernels.floor import floor_us, layer_family
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.result import Result
from convkernels.target import Target
from convtune.store.database import Database, chunks, next_revision, now, upsert
from convtune.store.fleet import parse_target
from convtune.store.records import Platform, digest
from convtune.store.tables import forms, platforms, problems, results, tunings

_RESULT_LIST = TypeAdapter(list[Result])
_WINNER_COLUMNS = (
    "family",
    "algorithm",
    "workspace_bytes",
    "baseline_us",
    "time_us",
    "gain",
    "over_floor",
    "tuned_at",
)
_NO_WINNER = dict.fromkeys(_WINNER_COLUMNS[:4]) | dict.fromkeys(_WINNER_COLUMNS[4:], 0)

_NAMED_FORMS = (
    forms.c.device == sa.bindparam("device"),
    forms.c.key.in_(sa.bindparam("keys", expanding=True)),
)
_BODIES = sa.select(forms.c.key, results.c.body).join_from(forms, results).where(*_NAMED_FORMS)
TUNED = (
    sa.select(forms.c.id, forms.c.key, tunings.c.full, tunings.c.winner)
    .join_from(forms, tunings)
    .where(*_NAMED_FORMS, tunings.c.platform == sa.bindparam("platform"))
    .where(tunings.c.winner.is_not(None))
)


class Results:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of(self, device: str, form_key: str) -> list[Result]:
        return self.of_many(device, [form_key]).get(form_key, [])

    def of_many(self, device: str, form_keys: Iterable[str]) -> dict[str, list[Result]]:
        """Forms without results are left out."""
        bodies = defaultdict(list)
        with self._database.read() as connection:
            for keys in chunks(set(form_keys)):
                for key, body in connection.execute(_BODIES, {"device": device, "keys": keys}):
                    bodies[key].append(body)
        return {key: _parse(texts) for key, texts in bodies.items()}

    def winners(self, platform: Platform, form_keys: Iterable[str]) -> dict[str, Result]:
        """The choice without constraints, pins or bans, for the forms tuned on this platform."""
        where = {"device": platform.device, "platform": platform.id}
        with self._database.read() as connection:
            rows = [
                row
                for keys in chunks(set(form_keys))
                for row in connection.execute(TUNED, where | {"keys": keys})
            ]
        return {row.key: Result.model_validate_json(row.winner) for row in rows}

    def save(
        self, platform: str, problem: Problem, found: Sequence[Result], effort: Effort | None = None
    ) -> None:
        """With `effort`, the form counts as tuned on the platform."""
        with self._database.write() as connection:
            record(connection, platform, [problem], found, effort)


def record(
    connection: sa.Connection,
    platform: str,
    aliases: Sequence[Problem],
    found: Sequence[Result],
    effort: Effort | None,
) -> None:
    """Store what a tuning found for `aliases`, which share one form.

    A result replaces all that the platform could see of its variant. Other versions keep theirs.
    """
    moment = now(connection)
    target = parse_target(connection.scalar(sa.select(platforms.c.target).filter_by(id=platform)))
    form_id = touch_form(connection, target.id, aliases[0])
    latest = {result.algorithm: result for result in found}
    kept: list[Result] = []
    replaced: list[Result] = []
    for old in stored_results(connection, form_id):
        stale = old.algorithm in latest and old.runs_with(target.versions)
        (replaced if stale else kept).append(old)
    for identities in chunks(map(identity, replaced)):
        gone = results.c.identity.in_(identities)
        connection.execute(results.delete().where(results.c.form_id == form_id, gone))
    upsert(connection, results, [result_row(form_id, r, moment) for r in latest.values()])
    if effort:
        note_tuning(connection, form_id, platform, effort == "full", moment)
    list_problems(connection, target.id, dict.fromkeys(aliases, form_id))
    elect(connection, form_id, Form.of(aliases[0]), [*kept, *latest.values()])


def stored_results(connection: sa.Connection, form_id: int) -> list[Result]:
    return _parse(connection.scalars(sa.select(results.c.body).filter_by(form_id=form_id)))


def touch_form(connection: sa.Connection, device: str, problem: Problem) -> int:
    """The id of a problem's form, which is marked as changed."""
    key, revision = Form.of(problem).key, next_revision(connection)
    update = forms.update().where(forms.c.device == device, forms.c.key == key)
    insert = forms.insert().values(device=device, key=key, problem=problem.key)
    return int(
        connection.scalar(update.values(revision=revision).returning(forms.c.id))
        or connection.scalar(insert.values(revision=revision).returning(forms.c.id))
    )


def result_row(form_id: int, result: Result, measured_at: float) -> dict[str, Any]:
    return {
        "form_id": form_id,
        "identity": identity(result),
        "body": result.model_dump_json(exclude_defaults=True),
        "measured_at": measured_at,
    }


def note_tuning(
    connection: sa.Connection, form_id: int, platform: str, full: bool, tuned_at: float
) -> None:
    row = {"form_id": form_id, "platform": platform, "full": full, "tuned_at": tuned_at}
    if before := connection.execute(
        tunings.select().filter_by(form_id=form_id, platform=platform)
    ).first():
        row |= {"full": full or before.full, "tuned_at": max(tuned_at, before.tuned_at)}
    upsert(connection, tunings, [row])


def list_problems(connection: sa.Connection, device: str, form_ids: Mapping[Problem, int]) -> None:
    """Add problems to the listing. Each takes the winner of a listed problem of the same form."""
    listed, winners = set(), {}
    undecided = _NO_WINNER | {"tuned_at": now(connection)}
    for ids in chunks(set(form_ids.values())):
        for row in connection.execute(problems.select().where(problems.c.form_id.in_(ids))):
            listed.add(row.key)
            winners[row.form_id] = {name: getattr(row, name) for name in _WINNER_COLUMNS}
    rows = [
        {"form_id": form_id, "key": key, "device": device, "layer_family": layer_family(problem)}
        | {"op": problem.op, "dtype": problem.dtype, "layout": problem.layout}
        | winners.get(form_id, undecided)
        for problem, form_id in form_ids.items()
        if (key := problem.key) not in listed
    ]
    upsert(connection, problems, rows, on=["key", "device"])


def elect(connection: sa.Connection, form_id: int, form: Form, known: Sequence[Result]) -> None:
    """Work out the form's winners afresh. Platforms share results, so one tuning can move all."""
    tuned = sa.select(tunings, platforms.c.target).join_from(tunings, platforms)
    summary: dict[str, Any] = {}
    for row in connection.execute(
        tuned.where(tunings.c.form_id == form_id).order_by(tunings.c.tuned_at)
    ).all():
        target = parse_target(row.target)
        winner = _winner(known, target)
        connection.execute(
            tunings.update()
            .filter_by(form_id=form_id, platform=row.platform)
            .values(winner=winner and winner.model_dump_json(exclude_defaults=True))
        )
        summary = _NO_WINNER | {"tuned_at": row.tuned_at}
        if winner and winner.time_us:
            baselines = [r for r in known if r.baseline and r.runs_with(target.versions)]
            baseline_us = next((r.time_us for r in baselines if r.time_us), None)
            summary |= {
                "family": winner.algorithm.name,
                "algorithm": str(winner.algorithm),
                "workspace_bytes": winner.workspace_bytes,
                "baseline_us": baseline_us,
                "time_us": winner.time_us,
                "gain": (baseline_us or 0) / winner.time_us,
                "over_floor": winner.time_us / floor_us(form, target),
            }
    if summary:
        connection.execute(problems.update().filter_by(form_id=form_id).values(summary))


def identity(result: Result) -> str:
    return digest(str(result.algorithm), result.requires)


def _winner(known: Sequence[Result], target: Target) -> Result | None:
    try:
        candidate = choose(known, Constraints(target.versions)).candidate
    except Refusal:
        return None
    assert isinstance(candidate, Result)
    return candidate


def _parse(bodies: Iterable[str]) -> list[Result]:
    return _RESULT_LIST.validate_json(f"[{','.join(bodies)}]")
