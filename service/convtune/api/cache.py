"""Answers of `/best` as finished bytes, and the layer that sends them without routing."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

# What Python's own structures take for an entry, and for each form that it rests on.
_ENTRY_BYTES, _FORM_BYTES = 400, 500

Question = bytes | tuple[bytes, bytes]
"""The query of a GET, or the query of a POST with its body's hash."""


class Worked(NamedTuple):
    body: bytes
    forms: Collection[str] | None
    """The forms that the answer rests on, or None if it must not be kept."""


class Cached(NamedTuple):
    headers: tuple[tuple[bytes, bytes], ...]
    body: bytes
    forms: Collection[str]
    nbytes: int


class AnswerCache:
    """Bounded in bytes; the least recently used goes first. Only the event loop touches it."""

    def __init__(self, limit_bytes: int) -> None:
        self.nbytes = self.hits = 0
        self.epoch = 0
        """Counts invalidations. An answer that was worked out across one may be stale."""
        self._limit_bytes = limit_bytes
        self._entries: OrderedDict[Question, Cached] = OrderedDict()
        self._questions: dict[str, set[Question]] = {}
        self._under_way: dict[tuple[Question, int], asyncio.Task[bytes]] = {}

    def get(self, question: Question) -> Cached | None:
        entry = self._entries.get(question)
        if entry is not None:
            self._entries.move_to_end(question)
            self.hits += 1
        return entry

    async def answer(self, question: Question, work: Callable[[], Awaitable[Worked]]) -> bytes:
        """All the ranks of a job ask the same thing at once, and share one piece of work."""
        if entry := self.get(question):
            return entry.body
        epoch = self.epoch

        async def keep() -> bytes:
            try:
                body, forms = await work()
            finally:
                del self._under_way[question, epoch]
            if forms is not None:
                self.put(question, body, forms, epoch)
            return body

        if (question, epoch) not in self._under_way:
            self._under_way[question, epoch] = asyncio.create_task(keep())
        return await asyncio.shield(self._under_way[question, epoch])

    def put(self, question: Question, body: bytes, forms: Collection[str], epoch: int) -> None:
        asked = question if isinstance(question, bytes) else b"".join(question)
        nbytes = _ENTRY_BYTES + len(asked) + len(body) + _FORM_BYTES * len(forms)
        if epoch != self.epoch or nbytes > self._limit_bytes or question in self._entries:
            return
        headers = ((b"content-type", b"application/json"), (b"content-length", b"%d" % len(body)))
        self._entries[question] = Cached(headers, body, forms, nbytes)
        self.nbytes += nbytes
        for form in forms:
            self._questions.setdefault(form, set()).add(question)
        while self.nbytes > self._limit_bytes:
            self._remove(next(iter(self._entries)))

    def forget(self, forms: Collection[str] | None) -> None:
        """Drop the answers that rest on these forms, or all."""
        self.epoch += 1
        if forms is None:
            self._entries, self._questions, self.nbytes = OrderedDict(), {}, 0
        for form in forms or ():
            for question in list(self._questions.get(form, ())):
                self._remove(question)

    def _remove(self, question: Question) -> None:
        entry = self._entries.pop(question)
        self.nbytes -= entry.nbytes
        for form in entry.forms:
            self._questions[form].remove(question)
            if not self._questions[form]:
                del self._questions[form]


class CachedAnswers:
    """Routing and validation cost several times what the server itself spends on a request."""

    def __init__(self, app: ASGIApp, cache: AnswerCache) -> None:
        self._app = app
        self._cache = cache

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asks = scope.get("path") == "/best" and scope.get("method") == "GET"
        if asks and (entry := self._cache.get(scope["query_string"])):
            await send({"type": "http.response.start", "status": 200, "headers": entry.headers})
            await send({"type": "http.response.body", "body": entry.body})
        else:
            await self._app(scope, receive, send)
