"""Pages of tuned problems."""

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Annotated

import sqlalchemy as sa
from pydantic import Field, FiniteFloat, TypeAdapter

from convkernels.errors import InvalidProblem
from convkernels.variant import Variant
from convtune.store.database import Database, Row
from convtune.store.records import Listed, Page, Sort
from convtune.store.tables import problems

_RowId = Annotated[int, Field(ge=0, lt=2**63)]
_KEY_CURSOR = TypeAdapter(tuple[str, _RowId])
_NUMBER_CURSOR = TypeAdapter(tuple[FiniteFloat, _RowId])
_MAX_WORDS = 16


class Listing:
    def __init__(self, database: Database) -> None:
        self._database = database

    def page(
        self,
        *,
        search: str = "",
        sort: Sort = "key",
        descending: bool = False,
        after: str | None = None,
        limit: int = 100,
        **equal: str | None,
    ) -> Page:
        """Each word of `search` must occur in the key, the layer family or the algorithm.

        `equal` filters by device, op, dtype, layout, layer_family or family.
        """
        order = (problems.c[sort], problems.c.id)
        query = problems.select().filter_by(**{k: v for k, v in equal.items() if v})
        searched = (problems.c.key, problems.c.layer_family, problems.c.algorithm)
        for word in search.split()[:_MAX_WORDS]:
            query = query.where(
                sa.or_(*(c.icontains(word[:400], autoescape=True) for c in searched))
            )
        if after:
            last = sa.tuple_(*map(sa.literal, _read_cursor(after, sort), (c.type for c in order)))
            query = query.where(
                sa.tuple_(*order) < last if descending else sa.tuple_(*order) > last
            )
        query = query.order_by(*(column.desc() if descending else column for column in order))
        with self._database.read() as connection:
            rows = connection.execute(query.limit(limit + 1)).all()
        cursor = None
        if len(rows) > limit:
            place = json.dumps([getattr(rows[limit - 1], sort), rows[limit - 1].id])
            cursor = urlsafe_b64encode(place.encode()).decode().rstrip("=")
        return Page([_listed(row) for row in rows[:limit]], cursor)


def _read_cursor(after: str, sort: Sort) -> tuple[str | float, int]:
    try:
        text = urlsafe_b64decode(after + "==")
        return (_KEY_CURSOR if sort == "key" else _NUMBER_CURSOR).validate_json(text)
    except ValueError:
        raise InvalidProblem("after", "is not the `next` of a page in this order") from None


def _listed(row: Row) -> Listed:
    fields = row._asdict()
    del fields["id"], fields["form_id"]
    fields |= {name: fields[name] or None for name in ("time_us", "gain", "over_floor")}
    fields["algorithm"] = row.algorithm and Variant.parse(row.algorithm)
    return Listed(**fields)
