"""What work on the board's CPU costs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HostCosts:
    """The host's part of the cost model. The defaults were fitted to public timings of calls from Python."""

    call_ms: float = 0.26
    """Every call of the DPU takes this long, besides the DPU's own time."""
    call_ms_per_mb: float = 0.70
    """A call takes this much longer for each MB of its int8 inputs and outputs."""

    def call_milliseconds(self, moved_bytes: int) -> float:
        """Returns the host's time for one call whose inputs and outputs have this many bytes in all."""
        return self.call_ms + self.call_ms_per_mb * moved_bytes / 1e6
