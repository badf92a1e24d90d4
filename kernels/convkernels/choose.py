"""From what is known about a problem and what a caller asks for, to one answer or a refusal."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from convkernels.errors import Refusal
from convkernels.result import BROKEN, Description, Result
from convkernels.variant import Attribute, Variant

Source = Literal["pinned", "measured", "heuristic"]

# A later tuning's variant has to be this much faster to unseat an earlier one's.
INCUMBENT_MARGIN = 1.02


@dataclass(frozen=True)
class Constraints:
    versions: Mapping[str, str]
    require: frozenset[Attribute] = frozenset()
    exclude: frozenset[Attribute] = frozenset()
    workspace_limit: int | None = None
    max_error: float | None = None


@dataclass(frozen=True)
class Ban:
    """Bars a family or one variant, alone or inside a rewrite."""

    family: str
    variant: Variant | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    """If given, only results that require these versions are barred."""

    def covers(self, candidate: Description) -> bool:
        named = any(
            link.name == self.family and self.variant in (None, link)
            for link in candidate.algorithm.chain
        )
        return named and self.versions.items() <= candidate.requires.items()


class Choice(NamedTuple):
    candidate: Description
    """A Result, unless it is a guess or borrowed from another batch size."""
    source: Source


def choose(
    results: Sequence[Result],
    constraints: Constraints,
    *,
    pin: Variant | None = None,
    bans: Sequence[Ban] = (),
    guesses: Callable[[], Iterable[Description]] = tuple,
    rebatch: Callable[[Result], Description | None] | None = None,
) -> Choice:
    """A pin, else the fastest measurement, else a guess. Raises Refusal.

    With `rebatch`, the results are those of another batch size. It describes a result's variant at
    the batch asked for, or returns None if it cannot run there.
    """
    current = [result for result in results if result.runs_with(constraints.versions)]
    broken = {r.algorithm for r in current if r.status in BROKEN}

    def allowed(candidate: Description) -> bool:
        failed = bool(broken) and candidate.algorithm in broken  # Hashing a variant is slow.
        return not failed and not any(ban.covers(candidate) for ban in bans)

    ranked = _ranked(r for r in current if r.status == "ok" and allowed(r))
    measured: Sequence[Description] = ranked
    if rebatch:
        portable = (r for r in ranked if "usable_depend_on_shape" not in r.attributes)
        measured = [moved for moved in map(rebatch, portable) if moved]
    if pin:
        pinned = [candidate for candidate in measured if candidate.algorithm == pin] or [
            guess for guess in guesses() if guess.algorithm == pin and allowed(guess)
        ]
        if not pinned:
            raise Refusal("no_algorithm", f"the pinned {pin} is banned, wrong or not available")
        return Choice(_first(pinned, constraints, f"the pinned {pin}"), "pinned")
    if measured or rebatch:
        return Choice(_first(measured, constraints, "every measured algorithm"), "measured")
    return Choice(_first(filter(allowed, guesses()), constraints, "every algorithm"), "heuristic")


def _ranked(results: Iterable[Result]) -> list[Result]:
    def order(result: Result) -> tuple[float, int, str]:
        handicap = INCUMBENT_MARGIN if result.generation > first else 1.0
        return (result.time_us or 0) * handicap, result.workspace_bytes or 0, str(result.algorithm)

    listed = list(results)
    if len(listed) < 2:
        return listed
    first = _incumbent_generation(listed)
    return sorted(listed, key=order)


def _incumbent_generation(results: Sequence[Result]) -> int:
    """Replay the tunings in order: the generation whose fastest result holds the title."""
    holder, to_beat = 0, float("inf")
    for result in sorted(results, key=lambda r: (r.generation, r.time_us or 0)):
        if (result.time_us or 0) * INCUMBENT_MARGIN < to_beat:
            holder, to_beat = result.generation, result.time_us or 0
    return holder


def _first(candidates: Iterable[Description], wanted: Constraints, subject: str) -> Description:
    """The first candidate that meets the constraints, or the refusal that is easiest to mend."""
    workspaces, mismatched, inexact = [], False, False
    for candidate in candidates:
        error = candidate.error if isinstance(candidate, Result) else None
        workspace = candidate.workspace_bytes or 0
        if wanted.max_error is not None and (error is None or error > wanted.max_error):
            inexact = True
        elif not wanted.require <= candidate.attributes or wanted.exclude & candidate.attributes:
            mismatched = True
        elif wanted.workspace_limit is not None and workspace > wanted.workspace_limit:
            workspaces.append(workspace)
        else:
            return candidate
    if workspaces:
        detail = f"{subject} that fits needs at least {min(workspaces)} bytes of workspace"
        raise Refusal("workspace_too_small", detail, min(workspaces))
    if mismatched:
        clauses = [f"lacks {name}" for name in sorted(wanted.require)]
        clauses += [f"has {name}" for name in sorted(wanted.exclude)]
        raise Refusal("attribute_mismatch", f"{subject} {' or '.join(clauses)}")
    if inexact:
        raise Refusal("no_algorithm", f"{subject} lacks a measured error within {wanted.max_error}")
    raise Refusal("no_algorithm", "no algorithm is left after bans, versions and failed checks")
