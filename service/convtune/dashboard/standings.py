"""Why each candidate for a problem is, or is not, the answer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from convkernels.choose import INCUMBENT_MARGIN
from convkernels.result import Result
from convtune.dashboard.formats import ratio
from convtune.schemas.responses import Answer
from convtune.store import StoredBan

_LEADERS = 3


@dataclass(frozen=True)
class Standing:
    result: Result
    verdict: str
    eligible: bool
    """Verified, not banned, and measured with the versions that the workers have."""
    chosen: bool
    frontier: bool
    """No eligible candidate is as fast with no more workspace."""
    notable: bool
    """Shown before the reader asks for all: a leader, or the best in some respect."""


def standings(
    results: Iterable[Result],
    answer: Answer | None,
    bans: Sequence[StoredBan],
    versions: Mapping[str, str],
) -> list[Standing]:
    """Fastest first, and then those without a time."""
    ordered = sorted(
        results, key=lambda r: (r.time_us or inf, r.workspace_bytes or 0, str(r.algorithm))
    )
    obstacles = [_obstacle(result, bans, versions) for result in ordered]
    chosen = next(
        (
            result
            for result, obstacle in zip(ordered, obstacles, strict=True)
            if answer and not obstacle and result.algorithm == answer.algorithm
        ),
        None,
    )
    found: list[Standing] = []
    least_workspace, families = inf, set()
    for result, obstacle in zip(ordered, obstacles, strict=True):
        frontier = not obstacle and (result.workspace_bytes or 0) < least_workspace
        if frontier:
            least_workspace = result.workspace_bytes or 0
        leads = len(found) < _LEADERS or result.algorithm.name not in families
        families.add(result.algorithm.name)
        notable = leads or frontier or result.baseline or result is chosen
        verdict = obstacle or _comparison(result, chosen, answer)
        found.append(Standing(result, verdict, not obstacle, result is chosen, frontier, notable))
    return found


def _obstacle(result: Result, bans: Sequence[StoredBan], versions: Mapping[str, str]) -> str | None:
    if result.status != "ok":
        return result.reason or result.status
    if ban := next((stored for stored in bans if stored.ban.covers(result)), None):
        return f"banned: {ban.reason}" if ban.reason else "banned"
    for name, version in result.requires.items():
        if versions.get(name) != version:
            return f"needs {name} {version}; the workers have {versions.get(name, 'none')}"
    return None


def _comparison(result: Result, chosen: Result | None, answer: Answer | None) -> str:
    pinned = answer is None or answer.source == "pinned"  # Only a pin refuses an eligible one.
    if result is chosen:
        return "pinned" if pinned else "the answer"
    if not (chosen and chosen.time_us and result.time_us):
        return "another is pinned" if pinned else "failed another check"
    behind = result.time_us / chosen.time_us
    if behind > 1:
        return f"{ratio(behind)} as slow" if behind >= 1.1 else f"{behind - 1:.1%} slower"
    if pinned:
        return "as fast or faster, but another is pinned"
    if result.generation > chosen.generation:
        return f"not {INCUMBENT_MARGIN - 1:.0%} faster than the incumbent"
    larger = (result.workspace_bytes or 0) > (chosen.workspace_bytes or 0)
    return "as fast, with more workspace" if larger else "as fast"
