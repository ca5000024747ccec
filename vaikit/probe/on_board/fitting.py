"""This module turns the times of the timing programs into the constants of the cost model."""

from __future__ import annotations

import math

import numpy as np

from vaikit.runtime import Json

# Within this share of the stated clock, a difference is taken for an error of the measurement.
_CLOCK_TOLERANCE = 0.03


def fit_costs(manifest: Json, seconds: Json, stated_mhz: int) -> Json:
    """Returns the entries of board.json that the times give, or nothing if the times make no sense."""
    timings, empty = manifest["timings"], seconds["empty"]
    megabytes = {name: 2 * math.prod(*entry["inputs"].values()) / 1e6 for name, entry in timings.items()}
    seconds_a_mb = max(0, seconds["large_tensors"] - empty) / megabytes["large_tensors"]
    # There is one program for each term, so this is a square system. It gives the seconds of one of each term.
    programs = [name for name, entry in timings.items() if entry["terms"]]
    terms = sorted({term for name in programs for term in timings[name]["terms"]})
    counts = [[timings[name]["terms"].get(term, 0) for term in terms] for name in programs]
    extra = [seconds[name] - empty - seconds_a_mb * megabytes[name] for name in programs]
    each = dict(zip(terms, np.linalg.solve(counts, extra).tolist()))
    cycle, byte = each.pop("cycles"), each.pop("cycles_per_byte")
    if not (1e-10 < cycle < 1e-6 and byte > 0):
        return {}
    dpu: dict[str, float] = {term: max(0, round(time / cycle)) for term, time in each.items()}
    # Each load port fills a line a cycle. Where the two ports set the pace, DDR's own limit does not show.
    if cycle / byte < 0.85 * 2 * manifest["target"]["lanes"]:
        dpu["ddr_bytes_per_cycle"] = round(cycle / byte, 1)
    else:
        dpu["ddr_bytes_per_cycle"] = 2 * manifest["target"]["lanes"]
    # The empty program still loads, copies and saves one byte.
    call = empty - cycle * (2 * dpu["transfer_startup"] + dpu["compute_startup"])
    megahertz = 1e-6 / cycle
    return {
        "clock_mhz": stated_mhz if abs(megahertz / stated_mhz - 1) < _CLOCK_TOLERANCE else round(megahertz),
        "dpu_costs": dpu,
        "host_costs": {"call_ms": max(0, call) * 1e3, "call_ms_per_mb": seconds_a_mb * 1e3},
    }
