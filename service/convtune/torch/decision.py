"""Which of a layer's ops to replace. A pure function of the plans, so all ranks agree."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from convkernels.vocabulary import Op
from convtune.torch.plans import Entry, Mode, Plans

# A smaller gain is within the noise of one short race.
MIN_GAIN, MIN_GAIN_US = 0.03, 1.0
# What a layer's path through Python costs the host where it is not measured: in compiled code,
# under the determinism flag, and where the gain dwarfs it.
ASSUMED_OVERHEAD_US = 100.0
# The GPU time that a layer must save for each microsecond of the host's, as slack gets scarcer.
# There is a last one because a model that waits for the GPU midway seems to have no slack at all.
PRICES = (1, 1.5, 2, 3, 5, 7, 10)


class Verdict(NamedTuple):
    reason: str | None
    """Why PyTorch keeps the op, if it does."""
    gain_us: float | None = None


class Candidate(NamedTuple):
    """A layer's ops, and how a step calls it."""

    entries: Mapping[Op, Entry]
    host_added_us: float | None = None
    """What its plans were measured to add in an eager step."""
    route_us: float = 0
    """What reaching the call costs the host on top of that."""
    calls: int = 1


def host_price(layers: Collection[Candidate], plans: Plans) -> float:
    """The lowest price at which the layers of a step add no more host time than it can spare."""
    if plans.mode != "eager" or plans.slack_us is None:
        return PRICES[0]

    def spent_us(layer: Candidate, price: float) -> float:
        ops = taken(decide(layer, plans.mode, price))
        return layer.calls * max(_added_us(layer, ops, plans.mode), 0) if ops else 0

    slack_us = plans.slack_us
    affordable = (p for p in PRICES if sum(spent_us(layer, p) for layer in layers) < slack_us)
    return next(affordable, PRICES[-1])


def decide(layer: Candidate, mode: Mode, price: float = PRICES[0]) -> dict[Op, Verdict]:
    verdicts = decide_ops(layer.entries, mode)
    gains = taken(verdicts)
    if mode in ("graph", "always") or None in gains.values():
        return verdicts
    saved_us, added_us = sum(gain or 0 for gain in gains.values()), _added_us(layer, gains, mode)
    if saved_us > price * added_us:
        return verdicts
    reason = f"the layer would save {saved_us:.0f} us and add {added_us:.0f} us of host time"
    reason += ", which the step cannot spare" if saved_us > added_us else ""
    return verdicts | {op: Verdict(reason, gain) for op, gain in gains.items()}


def decide_ops(entries: Mapping[Op, Entry], mode: Mode) -> dict[Op, Verdict]:
    """The verdicts if the layer as a whole is worth its host time."""
    verdicts = {op: _decide_op(entry, mode) for op, entry in entries.items()}
    if taken(verdicts):
        # A layer that leaves PyTorch altogether spares each start of the job cuDNN's search.
        ties = [op for op, verdict in verdicts.items() if _is_tie(entries[op], verdict)]
        verdicts |= {op: verdicts[op]._replace(reason=None) for op in ties}
    return verdicts


def taken(verdicts: Mapping[Op, Verdict]) -> dict[Op, float | None]:
    """The gain of each op that is replaced."""
    return {op: verdict.gain_us for op, verdict in verdicts.items() if not verdict.reason}


def _added_us(layer: Candidate, ops: Iterable[Op], mode: Mode) -> float:
    assumed_us = ASSUMED_OVERHEAD_US + sum(max(layer.entries[op].host_added_us, 0) for op in ops)
    if mode != "eager":
        return assumed_us
    return layer.route_us + (assumed_us if layer.host_added_us is None else layer.host_added_us)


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
