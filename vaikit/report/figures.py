"""These functions write quantities as a reader wants them."""

from collections.abc import Iterable, Sequence

from vaikit.records import TensorInfo

# The most that is ever measured: float32 cannot tell a smaller error from none.
_EXACT_DB = 150


def three_digits(number: float) -> str:
    """Writes three digits, or more where a large number would otherwise need an exponent."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def compact(number: float) -> str:
    """Writes a number with a prefix, as in 3.86 G."""
    return _with_prefix(number).rstrip()


def byte_size(size: int) -> str:
    return f"{_with_prefix(size)}B"


def _with_prefix(number: float) -> str:
    for prefix in ("", "k", "M", "G"):
        if number < 999.5:
            return f"{number:.3g} {prefix}"
        number /= 1000
    return f"{three_digits(number)} T"


def duration(milliseconds: float) -> str:
    if 0 < milliseconds < 0.9995:
        return f"{milliseconds * 1000:.3g} µs"
    return f"{three_digits(milliseconds)} ms"


def decibels(sqnr_db: float) -> str:
    return "exact" if sqnr_db >= _EXACT_DB else f"{sqnr_db:.1f} dB"


def describe_share(share: float) -> str:
    """A share is never rounded up to everything, or down to nothing."""
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def fine_share(share: float) -> str:
    """Writes a share that matters even when tiny."""
    return "<0.01%" if 0 < share < 0.0001 else f"{share:.2%}" if share else "0%"


def shape_text(tensor: TensorInfo) -> str:
    if tensor.shape is None:
        return "unknown shape"
    return "\N{MULTIPLICATION SIGN}".join("?" if size is None else str(size) for size in tensor.shape) or "scalar"


def int8_bytes(tensors: Iterable[TensorInfo]) -> int:
    """Tensors enter and leave the DPU with one byte for each value."""
    return sum(tensor.size or 0 for tensor in tensors)


def some(items: Sequence[str], most: int = 3) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")
