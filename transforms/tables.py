"""Rules leave facts for later rules in the driver's side tables, which last for one rewriting of one graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from vaikit.ir.matching import VIEWS, is_op
from vaikit.ir.ops import Pointwise, Shape
from vaikit.transforms.building.layout import Layout


@dataclass(frozen=True)
class Preference:
    """The next convolution or pool wants its input in this layout."""

    channel_axis: int | None = None
    rank: int = 0
    calls: int = 1


@dataclass
class SideTables:
    stems: dict[ir.Node, str] = field(default_factory=dict)
    """Each node that a rule has built will be named after this layer."""
    origins: dict[ir.Node, frozenset[str]] = field(default_factory=dict)
    """It does the work of the nodes that had these names before any rule fired."""
    preferences: dict[ir.Node, Preference] = field(default_factory=dict)
    curves: dict[ir.Node, tuple[Pointwise, ir.Node, int]] = field(default_factory=dict)
    """The last node of each function that moves to the DPU has its operator, its first node and that node's input."""
    peaks: Mapping[str, float] = field(default_factory=dict)
    """The clips of these names gave values of at most this magnitude on the calibration data."""
    finished: set[ir.Node] = field(default_factory=set)
    """These nodes match the rule that built them, which would otherwise fire on them without end."""
    shared_views: dict[tuple[ir.Value, Layout, Shape], ir.Value] = field(default_factory=dict)
    """All readers of a value in one layout and shape share one copy."""
    in_dpu_layout: set[ir.Value] = field(default_factory=set)
    """The CPU computes these values in the layout that the DPU left."""
    border_corrected: set[ir.Value] = field(default_factory=set)
    """A Mul corrects these averages to leave all their padding out. One that absorbs a Pad is a new value."""
    inexact_roundings: list[str] = field(default_factory=list)
    """These layers of a quantized source round to fewer than 8 bits a value that the DPU may not give exactly."""

    def origins_of(self, node: ir.Node) -> frozenset[str]:
        """A mere view may be shared by many layers, so it ties none of them together."""
        return frozenset() if is_op(node, *VIEWS) else self.origins.get(node, frozenset([node.name or ""]))
