"""Structured logs on standard error: an event, and the fields given as `extra`."""

import json
import logging
import sys
from datetime import UTC, datetime

from convtune.settings import Settings

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "color_message"}
_LIBRARIES = ("alembic", "dbos", "uvicorn")


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, context: dict[str, str]) -> None:
        super().__init__()
        self._as_json = as_json
        self._context = context

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        fields = {k: v for k, v in vars(record).items() if k not in _STANDARD_FIELDS}
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        level, event = record.levelname.lower(), record.getMessage()
        if self._as_json:
            head = {"time": moment.isoformat(), "level": level, "logger": record.name}
            tail = {"exception": trace} if trace else {}
            return json.dumps(head | {"event": event} | self._context | fields | tail, default=str)
        pairs = " ".join(f"{name}={json.dumps(v, default=str)}" for name, v in fields.items())
        return f"{moment.astimezone():%H:%M:%S} {level:7} {event} {pairs}\n{trace}".rstrip()


def set_up_logs(settings: Settings, **context: str) -> None:
    """`context` is added to each JSON line of this process."""
    as_json = settings.log_format == "json" or (
        settings.log_format == "auto" and not sys.stderr.isatty()
    )
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json, context))
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))
    # DBOS installs its own text handler unless it finds one.
    logging.getLogger("dbos").handlers = [logging.NullHandler()]
    logging.getLogger("dbos").propagate = True
