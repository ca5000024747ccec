"""A target is a DPU configuration, decoded from its fingerprint."""

from __future__ import annotations

from dataclasses import dataclass, field

from vaikit.arch.costs import CostModel
from vaikit.arch.forms import UnprovenForm
from vaikit.errors import TargetError

FAMILY = "DPUCZDX8G"
DEFAULT_CLOCK_MHZ = 300

# Other DPU families, by the fingerprint's top byte.
OTHER_FAMILIES = {
    2: ("DPUCAHX8H", "Alveo"),
    3: ("DPUCAHX8L", "Alveo"),
    4: ("DPUCZDI4G", "4-bit Zynq"),
    5: ("DPUCVDX8H", "Versal"),
    6: ("DPUCVDX8G", "Versal"),
    7: ("DPUCADF8H", "Alveo"),
    9: ("DPUCV2DX8G", "Versal"),
    12: ("DPUCV3DX8G", "Versal"),
}

# (pixel parallel, channel parallel), by the fingerprint's lowest four bits.
_SIZES = ((4, 8), (4, 10), (8, 8), (4, 12), (8, 10), (8, 12), (8, 14), (8, 16), (4, 4), (2, 6), (2, 8), (2, 4))

# The configurations that AMD names without a fingerprint suffix: those of Vitis AI 3.0 and 3.5.
NAMED_FINGERPRINTS = {
    f"{FAMILY}_ISA1_B{2 * rows * lanes * lanes}": 0x0101000056010000 | (rows // 2) << 8 | code
    for code, (rows, lanes) in enumerate(_SIZES[:8])
}


@dataclass(frozen=True)
class Target:
    """A target is one DPUCZDX8G. The fingerprint fixes everything but the board, cores, clock and costs."""

    fingerprint: int
    pixel_parallel: int
    channel_parallel: int
    image_groups: int
    alu_parallel: int
    """Rows that one ALU or ELEW instruction can produce."""
    conv_leaky_relu: bool
    alu_leaky_relu: bool
    channel_augmentation: bool
    max_conv_stride_out: int
    max_alu_stride_out: int
    bank_depth: int = 2048
    board: str | None = None
    cores: int = 1
    clock_mhz: int = DEFAULT_CLOCK_MHZ
    costs: CostModel = field(default_factory=CostModel, repr=False)
    unlocked: frozenset[UnprovenForm] = frozenset()
    """Generated code may use these forms, although AMD's does not."""
    failed: frozenset[UnprovenForm] = frozenset()
    """These forms failed the probe on this board, and no code may have them."""

    @classmethod
    def from_fingerprint(cls, fingerprint: int) -> Target:
        """Decodes a fingerprint, refusing other DPUs and impossible configurations."""
        _require_isa1(fingerprint)

        def bits(lowest: int, count: int = 1) -> int:
            return (fingerprint >> lowest) & ((1 << count) - 1)

        if bits(0, 4) >= len(_SIZES):
            raise _impossible(fingerprint, f"no DPU has size code {bits(0, 4)}")
        rows, lanes = _SIZES[bits(0, 4)]
        if bits(24, 2) < 2:
            raise _impossible(fingerprint, f"it gives {bits(24, 2)} image bank groups, and a DPU has 2 or 3")
        if not 1 <= bits(8, 4) <= rows:
            raise _impossible(fingerprint, f"it gives an ALU of {bits(8, 4)} rows, where 1 to {rows} are possible")

        def max_stride_out(log_divisor: int) -> int:
            if rows >> log_divisor == 0:
                raise _impossible(fingerprint, f"it divides {rows} write ports by {1 << log_divisor}")
            return min(4, rows >> log_divisor) if log_divisor else 4

        return cls(
            fingerprint=fingerprint,
            pixel_parallel=rows,
            channel_parallel=lanes,
            image_groups=bits(24, 2),
            alu_parallel=bits(8, 4),
            conv_leaky_relu=bool(bits(28)),
            alu_leaky_relu=bool(bits(29)),
            channel_augmentation=bool(bits(26)),
            max_conv_stride_out=max_stride_out(bits(32, 2)),
            max_alu_stride_out=max_stride_out(bits(34, 2)),
        )

    @property
    def fingerprint_hex(self) -> str:
        return f"{self.fingerprint:#x}"

    @property
    def size(self) -> str:
        """This is the peak operations a cycle, such as "B4096"."""
        return f"B{2 * self.pixel_parallel * self.channel_parallel**2}"

    @property
    def name(self) -> str:
        """This is the DPU's name as AMD's tools spell it."""
        plain = f"{FAMILY}_ISA1_{self.size}"
        return plain if NAMED_FINGERPRINTS.get(plain) == self.fingerprint else f"{plain}_{self.fingerprint:016X}"

    @property
    def conv_weight_bank(self) -> int:
        """This is the first of the conv weight banks, which is also the number of image banks."""
        return self.image_groups * self.pixel_parallel

    @property
    def alu_weight_bank(self) -> int:
        return self.conv_weight_bank + self.channel_parallel

    @property
    def bias_bank(self) -> int:
        return self.alu_weight_bank + 1

    @property
    def bank_count(self) -> int:
        return self.bias_bank + 1


def other_family_error(subject: str, family: str, platform: str) -> TargetError:
    return TargetError(
        f"{subject} is the {platform} DPU {family}, which has another instruction set. "
        f"vaikit compiles only for the {FAMILY} of Zynq UltraScale+ and Kria boards; use AMD's Vitis AI for this one."
    )


def isa0_error(subject: str) -> TargetError:
    return TargetError(
        f"{subject} is a DPU with instruction set ISA0, from Vitis AI 2.0 or older. vaikit compiles only for "
        f"{FAMILY} ISA1: move the board to a Vitis AI 2.5 or newer image, or to DPU-PYNQ 2.5."
    )


def _require_isa1(fingerprint: int) -> None:
    family, isa = divmod(fingerprint >> 48, 256)
    subject = f"Fingerprint {fingerprint:#x}"
    if family in OTHER_FAMILIES:
        raise other_family_error(subject, *OTHER_FAMILIES[family])
    if (family, isa) == (1, 0):
        raise isa0_error(subject)
    if (family, isa) != (1, 1):
        raise _impossible(fingerprint, f"those of the {FAMILY} ISA1 have 15 hex digits and start with 0x101")


def _impossible(fingerprint: int, cause: str) -> TargetError:
    return TargetError(
        f"{fingerprint:#x} is not a valid fingerprint: {cause}. Copy it from `xdputil query` on the board."
    )
