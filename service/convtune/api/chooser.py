"""Feeds `choose` from the store: one caller's wishes, applied to any number of problems."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import batched, islice
from typing import NamedTuple, get_args

from convkernels.algorithms import catalog
from convkernels.algorithms.registry import FAMILIES
from convkernels.choose import Choice, Constraints, choose
from convkernels.errors import InvalidProblem, Refusal, RefusalCode, Unavailable
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.result import BROKEN, Description, Result
from convkernels.variant import Variant
from convkernels.vocabulary import PLAIN_LAYOUTS
from convtune.api.checks import check_fits, check_variant
from convtune.api.errors import Rejected
from convtune.schemas.requests import Wishes
from convtune.schemas.responses import Answer
from convtune.store import Platform, Store, StoredBan, pick_platform

# A guess can take tens of milliseconds, and one request may ask for thousands.
GUESSING_S = 20
_FORMS_AT_ONCE = 50
_MEASURES = ("time_us", "spread_us", "host_us", "error")

Outcome = Answer | Refusal | InvalidProblem | Rejected


class Case(NamedTuple):
    problem: Problem
    form: Form
    tuned: Form
    """The form whose results answer for it: its own, or that at the shared batch size."""


class Verdict(NamedTuple):
    outcome: Outcome
    tuned: bool
    """Whether it rests on measurements."""
    time_us: float | None = None
    """The time that it was chosen for, even where the answer has none."""


class Chooser:
    def __init__(
        self, store: Store, platforms: Sequence[Platform], bans: Iterable[StoredBan], wishes: Wishes
    ) -> None:
        self._store = store
        self._wishes = wishes
        self._platform, self.versions = _resolve(platforms, wishes.device, wishes.versions)
        self.device = self._platform.device
        self.target = self._platform.target
        self._bans = [stored.ban for stored in bans if stored.device in (None, self.device)]
        self._constraints = Constraints(
            self.versions, wishes.require, wishes.exclude, wishes.workspace_limit, wishes.max_error
        )
        self.forms: set[str] = set()
        """The forms that the outcomes so far rest on."""
        self.ran_out_of_time = False
        self._guessed_s = 0.0

    def answer(self, problem: Problem, *, any_layout: bool = False) -> Answer:
        [outcome] = self.outcomes([(problem, any_layout)])
        if not isinstance(outcome, Answer):
            raise outcome
        return outcome

    def outcomes(self, questions: Sequence[tuple[Problem, bool]]) -> list[Outcome]:
        """For each problem, and whether any plain layout will do."""
        groups = [self._cases(problem, any_layout) for problem, any_layout in questions]
        cases = [case for group in groups if isinstance(group, list) for case in group]
        verdicts = iter(self._verdicts(cases))
        return [
            _best(list(islice(verdicts, len(group)))) if isinstance(group, list) else group
            for group in groups
        ]

    def named(self, problem: Problem, variant: Variant) -> Description:
        """A variant that the caller insists on. Bans, failed checks and constraints still hold."""
        form = Form.of(problem)
        results = self._store.results.of(self.device, form.key)
        subject = self._measured(results, variant) or self._unmeasured(problem, form, variant)
        try:
            return choose(
                results, self._constraints, pin=variant, bans=self._bans, guesses=lambda: [subject]
            ).candidate
        except Refusal as refusal:
            detail = refusal.detail.removeprefix("the pinned ")
            raise Refusal(refusal.code, detail, refusal.minimum_workspace_bytes) from None

    def _unmeasured(self, problem: Problem, form: Form, variant: Variant) -> Description:
        check_variant(variant)
        check_fits(problem, form, self.target)
        if not catalog.needs_device(variant):
            try:
                return self._describe(form, variant)
            except Unavailable as reason:
                raise InvalidProblem("algorithm", f"{variant} cannot run this: {reason}") from None
        wishes = self._wishes
        if wishes.require or wishes.exclude or wishes.workspace_limit is not None:
            raise Refusal("no_algorithm", f"{variant} is not measured, so constraints cannot hold")
        return catalog.outline(variant, self.target)

    def _cases(self, problem: Problem, any_layout: bool) -> list[Case] | InvalidProblem:
        try:
            # Of two guesses the first stands, and tensor cores read channels-last.
            layouts = PLAIN_LAYOUTS[::-1] if self.target.kind == "cuda" else PLAIN_LAYOUTS
            problems = [problem.replace(layout=one) for one in layouts] if any_layout else [problem]
            return [self._case(one) for one in problems]
        except InvalidProblem as error:
            return error

    def _case(self, problem: Problem) -> Case:
        form, batch = Form.of(problem), self._wishes.shared_batch
        tuned = Form.of(problem.replace(input=(batch, *problem.input[1:]))) if batch else form
        return Case(problem, form, tuned)

    def _verdicts(self, cases: Sequence[Case]) -> list[Verdict]:
        """A form has hundreds of results. Its stored winner settles most questions without them."""
        forms = {form.key for case in cases for form in (case.form, case.tuned)}
        self.forms |= forms
        pins = self._store.rules.pinned(self.device, list(forms))
        winners: Mapping[str, Result] = {}
        if not self._wishes.shared_batch and self.versions == self.target.versions:
            winners = self._store.results.winners(self._platform, list(forms - pins.keys()))
        quick = [self._by_winner(case, winners.get(case.form.key)) for case in cases]
        slow = iter(self._by_results([c for c, q in zip(cases, quick, strict=True) if not q], pins))
        return [verdict or next(slow) for verdict in quick]

    def _by_winner(self, case: Case, winner: Result | None) -> Verdict | None:
        if winner is None:
            return None
        try:
            choice = choose([winner], self._constraints, bans=self._bans)
        except Refusal:
            return None
        return Verdict(self._answer(case.problem, choice), True, winner.time_us)

    def _by_results(self, cases: Sequence[Case], pins: Mapping[str, Variant]) -> Iterator[Verdict]:
        for batch in batched(cases, _FORMS_AT_ONCE):
            forms = {form.key for case in batch for form in (case.form, case.tuned)}
            results = self._store.results.of_many(self.device, list(forms))
            for case in batch:
                own, tuned = results.get(case.form.key, []), results.get(case.tuned.key, [])
                pin = pins.get(case.form.key) or pins.get(case.tuned.key)
                yield self._verdict(case, own, tuned, pin)

    def _verdict(
        self, case: Case, own: Sequence[Result], results: Sequence[Result], pin: Variant | None
    ) -> Verdict:
        tuned = any(r.status == "ok" and r.runs_with(self.versions) for r in results)
        batch = self._wishes.shared_batch
        if batch and not tuned:
            return Verdict(Refusal("no_algorithm", f"it is not tuned at batch {batch}"), False)
        if not tuned and self._guessed_s > GUESSING_S:
            self.ran_out_of_time = True
            detail = f"the guesses before this one took {GUESSING_S} s: ask for it again"
            return Verdict(Rejected(429, "busy", detail), False)
        start = time.monotonic()
        broken = {r.algorithm for r in own if r.status in BROKEN and r.runs_with(self.versions)}
        try:
            if batch or not tuned:
                check_fits(case.problem, case.form, self.target)
            choice = choose(
                results,
                self._constraints,
                pin=pin,
                bans=self._bans,
                guesses=tuple if batch else partial(self._guesses, case.form, pin),
                rebatch=partial(self._rebatch, case.form, broken) if batch else None,
            )
        except (Refusal, InvalidProblem) as error:
            return Verdict(error, tuned or pin is not None)
        finally:
            self._guessed_s += 0 if tuned else time.monotonic() - start
        basis = self._measured(results, choice.candidate.algorithm)
        time_us = basis.time_us if basis else None
        return Verdict(self._answer(case.problem, choice), tuned or pin is not None, time_us)

    def _measured(self, results: Iterable[Result], variant: Variant) -> Result | None:
        same = (r for r in results if r.algorithm == variant and r.status == "ok")
        return next((r for r in same if r.runs_with(self.versions)), None)

    def _guesses(self, form: Form, pin: Variant | None) -> Iterable[Description]:
        if pin:
            try:
                return [self._describe(form, pin)]
            except Unavailable:
                return []
        guesses = (g for g in catalog.guesses(form, self.target) if g.runs_with(self.versions))
        # No guess has a measured error, so one is enough to tell `choose` why it refuses.
        return guesses if self._wishes.max_error is None else islice(guesses, 1)

    def _rebatch(self, form: Form, broken: set[Variant], result: Result) -> Description | None:
        if result.algorithm in broken:
            return None
        try:
            moved = self._describe(form, result.algorithm)
        except Unavailable:
            return None
        # What verification took back at one batch size is not promised at another.
        attributes = moved.attributes | result.attributes
        if "reproducible" not in moved.attributes & result.attributes:
            attributes -= {"reproducible"}
        if "usable_depend_on_shape" in attributes:
            return None
        return moved.model_copy(update={"attributes": attributes})

    def _describe(self, form: Form, variant: Variant) -> Description:
        if catalog.needs_device(variant):
            raise Unavailable("only the device can describe it")
        described = catalog.describe(form, variant, catalog.lower(form, variant, self.target))
        if not described.runs_with(self.versions):
            raise Unavailable("no worker has the versions asked for")
        return described

    def _answer(self, problem: Problem, choice: Choice) -> Answer:
        candidate = choice.candidate
        measured = {name: getattr(candidate, name, None) for name in _MEASURES}
        return Answer.model_construct(  # Validating would check the whole problem again.
            key=problem.key,
            problem=problem,
            device=self.device,
            algorithm=candidate.algorithm,
            source=choice.source,
            workspace_bytes=candidate.workspace_bytes or 0,
            attributes=candidate.attributes,
            requires=candidate.requires,
            **measured,
        )


def _resolve(
    platforms: Sequence[Platform], device: str | None, asked: Mapping[str, str] | None
) -> tuple[Platform, Mapping[str, str]]:
    """The platform nearest to the caller's, and the versions that the caller can replay.

    A caller that replays knows its own families, so a list that names one is complete. A list of
    libraries alone is a question about the fleet, and the platform fills in the rest.
    """
    newest = pick_platform(platforms, device)
    if not asked:
        return newest, newest.target.versions
    same_device = (platform for platform in platforms if platform.device == newest.device)
    nearest = max(same_device, key=lambda p: len(asked.items() & p.target.versions.items()))
    complete = any(name in FAMILIES and not FAMILIES[name].needs_device for name in asked)
    return nearest, asked if complete else {**nearest.target.versions, **asked}


def _best(verdicts: Sequence[Verdict]) -> Outcome:
    """Of a problem's layouts: the fastest that is tuned, else the refusal easiest to mend."""

    def order(verdict: Verdict) -> tuple[bool, int, float]:
        outcome, codes = verdict.outcome, get_args(RefusalCode)
        if isinstance(outcome, Answer):
            return not verdict.tuned, -1, verdict.time_us or float("inf")
        if isinstance(outcome, Refusal):
            least = outcome.minimum_workspace_bytes or 0
            return not verdict.tuned, codes.index(outcome.code), least
        return True, len(codes), 0

    return (min(verdicts, key=order) if len(verdicts) > 1 else verdicts[0]).outcome
