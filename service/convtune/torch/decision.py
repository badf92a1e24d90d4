"""Which of a layer's ops to replace. A pure function of the plans, so all ranks agree."""

from collections.abc import Mapping
from typing import NamedTuple

from convkernels.vocabulary import Op
from convtune.torch.plans import Entry, Mode

# A smaller gain is within the noise of one short race.
MIN_GAIN, MIN_GAIN_US = 0.03, 1.0
# Stands in for the measured overhead where a job must not depend on its own timings.
ASSUMED_OVERHEAD_US = 100.0


class Verdict(NamedTuple):
    reason: str | None
    """Why PyTorch keeps the op, if it does."""
    gain_us: float | None = None


def decide(
    entries: Mapping[Op, Entry], mode: Mode, overhead_us: float | None, route_us: float = 0
) -> dict[Op, Verdict]:
    """`route_us` is what reaching the call costs the host, beyond `overhead_us`."""
    verdicts = {op: _decide_op(entry, mode) for op, entry in entries.items()}
    if any(verdict.reason is None for verdict in verdicts.values()):
        # A layer that leaves PyTorch altogether spares each start of the job cuDNN's search.
        ties = [op for op, verdict in verdicts.items() if _is_tie(entries[op], verdict)]
        verdicts |= {op: verdicts[op]._replace(reason=None) for op in ties}
    gains = {op: verdict.gain_us for op, verdict in verdicts.items() if not verdict.reason}
    if mode in ("graph", "always") or None in gains.values():
        return verdicts
    saved_us = sum(gain or 0 for gain in gains.values())
    added_us = sum(entries[op].host_added_us for op in gains)
    added_us += ASSUMED_OVERHEAD_US if overhead_us is None else overhead_us
    added_us += route_us if mode == "eager" else 0
    if saved_us > added_us:
        return verdicts
    reason = f"the layer would save {saved_us:.0f} us and add {added_us:.0f} us of host time"
    return verdicts | {op: Verdict(reason, gain) for op, gain in gains.items()}


def _is_tie(entry: Entry, verdict: Verdict) -> bool:
    return (
        verdict.gain_us is not None and verdict.gain_us > -MIN_GAIN_US and entry.host_added_us <= 0
    )


def _decide_op(entry: Entry, mode: Mode) -> Verdict:
    if entry.answer is None:
        return Verdict(entry.reason or "has no answer")
    theirs = entry.pytorch_us
    if mode == "compile":  # Inductor takes the bias out of a convolution and fuses it elsewhere.
        theirs = entry.pytorch_without_bias_us or theirs
    if theirs is None or entry.time_us is None:
        return Verdict(None)
    gain_us = theirs - entry.time_us
    if mode != "always" and gain_us <= max(MIN_GAIN * theirs, MIN_GAIN_US):
        return Verdict("no faster than PyTorch", gain_us)
    if mode in ("eager", "compile") and gain_us <= entry.host_added_us:
        return Verdict(f"adds {entry.host_added_us:.0f} us of host time", gain_us)
    return Verdict(None, gain_us)
