"""Answers "will this be faster?" from a report's estimate, in the same words for the terminal and the page."""

import shlex
from dataclasses import dataclass
from typing import Literal

from vaikit.records import Change, Estimate, Report
from vaikit.report.causes import cpu_causes
from vaikit.report.figures import duration, some, three_digits

# The CPU's rates are known too loosely for a smaller speed-up to be called a gain.
_CLEAR_GAIN = 1.25
_NOTABLE_SHARE = 0.02


@dataclass(frozen=True)
class TimeShare:
    """This is one of the four parts of a run's time."""

    kind: Literal["dpu", "calls", "conversions", "cpu"]
    title: str
    ms: float
    share: float


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["pays", "even", "loses", "unused"]
    headline: str
    times: str
    """This compares the deployment's time with that of the CPU alone."""
    limit: str
    """This names the largest part of the time."""
    caveats: tuple[str, ...]


def time_shares(estimate: Estimate) -> list[TimeShare]:
    total = estimate.total_ms or 1
    return [
        TimeShare("dpu", "the DPU's work", estimate.dpu_ms, estimate.dpu_ms / total),
        TimeShare("calls", "calling the DPU", estimate.calls_ms, estimate.calls_ms / total),
        TimeShare("conversions", "int8 conversions", estimate.conversions_ms, estimate.conversions_ms / total),
        TimeShare("cpu", "CPU operators", estimate.operators_ms, estimate.operators_ms / total),
    ]


def verdict_of(report: Report) -> Verdict:
    estimate = report.estimate
    times, caveats = f"About {duration(estimate.total_ms)} a run", _caveats(estimate)
    if not report.placement.dpu_subgraphs:
        return Verdict("unused", "It all runs on the CPU", f"{times}.", "", caveats)
    times += f", against {duration(estimate.cpu_only_ms)} on the CPU alone."
    if estimate.predict_ms:
        # A small detector's decoder can cost more than the steps that it replaces.
        skips = "skips some of that and " if estimate.predict_ms < estimate.total_ms else ""
        rate = f"{three_digits(1000 / estimate.predict_ms)} frames a second"
        times += f" On a frame, `predict` {skips}takes about {duration(estimate.predict_ms)}: {rate}."
    largest = max(time_shares(estimate), key=lambda part: part.ms)
    limit = f"The speed is limited by {largest.title}: {largest.share:.0%} of the time."
    speed_up = estimate.cpu_only_ms / estimate.total_ms if estimate.cpu_only_ms and estimate.total_ms else 1
    if speed_up >= _CLEAR_GAIN:
        return Verdict("pays", f"The DPU pays: {_factor(speed_up)} as fast as the CPU alone", times, limit, caveats)
    if speed_up >= 1:
        return Verdict("even", "The DPU makes little difference", times, limit, caveats)
    return Verdict("loses", "The DPU does not pay: the CPU alone is faster", times, limit, caveats)


def _factor(ratio: float) -> str:
    return f"{ratio:.1f} times" if ratio < 9.95 else f"{ratio:,.0f} times"


def _caveats(estimate: Estimate) -> tuple[str, ...]:
    loops = some(estimate.unbounded_loops)
    caveats = (
        (estimate.is_rough, "The DPU's part is rough until there is machine code."),
        (bool(loops), f"No bound is known for {loops}, whose time is given for each iteration."),
        (estimate.has_open_sizes, "Sizes that are unknown count as 1."),
    )
    return tuple(text for holds, text in caveats if holds)


def ranked_changes(report: Report) -> list[Change]:
    """Returns what would save time, the most first. One with no flags alters the model, and saves at most that."""
    changes = list(report.estimate.changes)
    tried = {change.flags[0] for change in changes}
    for cause in cpu_causes(report.subgraphs):
        reason = cause.reason
        if not reason.is_benign and reason.flag not in tried and cause.ms > _NOTABLE_SHARE * report.estimate.total_ms:
            changes.append(Change(f"Move work off the CPU: {reason.cause}", reason.remedy, (), cause.ms))
    return sorted(changes, key=lambda change: -change.saves_ms)


def saving(change: Change) -> str:
    return f"{'about' if change.flags else 'up to'} {duration(change.saves_ms)}"


def flags_of(change: Change) -> str:
    return shlex.join(change.flags)
