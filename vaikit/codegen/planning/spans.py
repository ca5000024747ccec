"""Sums up what each run of consecutive layers would need if it went down the image together, stripe by stripe."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from vaikit.arch import Target
from vaikit.codegen.geometry import compute_cycles, groups, stripes, transfer_cycles, weight_lines
from vaikit.codegen.layers import Kind, Layer
from vaikit.codegen.planning.frames import Frame, Layout, can_stack_rows
from vaikit.codegen.views import View, ceil_div
from vaikit.constraints.hardware import MAX_CONV_KERNEL, MAX_CONV_STRIDE
from vaikit.isa import Engine

_MAX_LAYERS = 20
_MAX_LAYERS_WITH_STREAMED_WEIGHTS = 4


class Cycles(NamedTuple):
    """Each further strip repeats some start-ups, and some columns at its edge."""

    whole: float = 0
    per_cut: float = 0

    def plus(self, other: "Cycles") -> "Cycles":
        return Cycles(self.whole + other.whole, self.per_cut + other.per_cut)

    def at(self, strips: int) -> float:
        return self.whole + (strips - 1) * self.per_cut


class Reach(NamedTuple):
    """How far a frame's users lie from the last layer: stripes ahead of it, and columns beyond its strip."""

    front: int
    tail: int
    halo: int

    def joined(self, other: "Reach | None") -> "Reach":
        other = other or self
        return Reach(max(self.front, other.front), min(self.tail, other.tail), max(self.halo, other.halo))

    def blocks(self, frame: Frame) -> int:
        return 1 + ceil_div(self.front, frame.rows_per_bank) - self.tail // frame.rows_per_bank


class Crossing(NamedTuple):
    """An image that enters or leaves the span."""

    frame: Frame
    engine: Engine
    cycles: Cycles
    can_stay: bool
    """Its other end uses the same frame, so it could stay in the banks."""


class Work(NamedTuple):
    conv: Cycles = Cycles()
    misc: Cycles = Cycles()
    weight_lines: int = 0
    weight_cycles: int = 0
    streamed_weights: tuple[tuple[int, int], ...] = ()
    """For each convolution, its stripes and the cycles that loading its weights takes."""

    def plus(self, other: "Work") -> "Work":
        return Work(
            self.conv.plus(other.conv),
            self.misc.plus(other.misc),
            self.weight_lines + other.weight_lines,
            self.weight_cycles + other.weight_cycles,
            self.streamed_weights + other.streamed_weights,
        )


class Footprint(NamedTuple):
    """Lines of image banks: those that strips divide, and those that each strip needs in full."""

    divisible: int = 0
    fixed: int = 0

    def strips(self, room: float) -> int | None:
        if self.divisible <= room:
            return 1
        return ceil_div(self.divisible, int(room) - self.fixed) if int(room) > self.fixed else None


@dataclass(frozen=True, eq=False)
class Span:
    first: int
    stop: int
    stripes: int
    columns: int
    work: Work
    depthwise: Work
    """The part of `work` that the conv engine could take over, on both engines."""
    frames: dict[Frame, Reach]
    crossings: tuple[Crossing, ...]

    def held(self, batch: int, spare: int = 1) -> dict[Frame, int]:
        """Blocks of each frame that are in the banks at once. A spare one lets its writer run ahead."""
        return {
            frame: min(frame.blocks, reach.blocks(frame) + batch - 1 + spare) for frame, reach in self.frames.items()
        }

    def footprints(self, batch: int, spare: int = 1) -> tuple[Footprint, Footprint]:
        """That of all frames, and that of the largest which must lie in one bank group."""
        parts, largest = [], Footprint()
        for frame, blocks in self.held(batch, spare).items():
            reach = self.frames[frame]
            column = blocks * frame.column_lines
            parts.append(Footprint(column * frame.columns, column * (reach.halo + 1)))
            together = blocks if reach.blocks(frame) > 1 else 1
            largest = max(largest, Footprint(*(lines * together // blocks for lines in parts[-1])))
        return Footprint(*map(sum, zip(*parts, strict=True))), largest

    @cached_property
    def usual_footprints(self) -> tuple[Footprint, Footprint]:
        return self.footprints(1)


def on_conv_engine(layer: Layer, layout: Layout) -> Layer | None:
    """A depthwise convolution's twin for the conv engine, which takes more rows at once than the ALU."""
    window = layer.window
    if layer.kind != Kind.ALU or not layer.parameters:
        return None
    if max(window.kernel) > MAX_CONV_KERNEL or max(window.strides) > MAX_CONV_STRIDE:
        return None
    arithmetic = {name: value for name, value in layer.arithmetic.items() if name != "exec_mode"}
    twin = replace(layer, kind=Kind.DIAGONAL_CONV, arithmetic=arithmetic)
    return twin if can_stack_rows(twin, layout.output[layer].frame.rows_per_bank, layout.target) else None


class Spans:
    """Every span of a layout, by the index at which it stops."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.twins = {layer: twin for layer in layout.layers if (twin := on_conv_engine(layer, layout))}
        self._work = {layer: _work(layer, layout.target) for layer in (*layout.layers, *self.twins.values())}
        self.ending = {stop: list(self._ending(stop)) for stop in range(1, len(layout.layers) + 1)}

    def _ending(self, stop: int) -> Iterator[Span]:
        layout, target = self._layout, self._layout.target
        frames: dict[Frame, Reach] = {}
        loads: dict[tuple[Frame, View], tuple[Crossing, list[Layer]]] = {}
        saves: list[Crossing] = []
        work, depthwise, most_stripes = Work(), Work(), 1
        for first in reversed(range(max(0, stop - _MAX_LAYERS), stop)):
            layer = layout.layers[first]
            inside = [reading for reading in layout.readers[layer] if layout.index[reading.layer] < stop]
            if not all(layout.hands_over(layer, reading) for reading in inside):
                return
            frame = layout.output[layer].frame
            lead, _, halo = frames[frame] if inside else Reach(0, 0, 0)
            frames[frame] = Reach(lead, lead, halo).joined(frames.get(frame))
            work = work.plus(self._with_halo(layer, halo))
            if layer in self.twins:
                depthwise = depthwise.plus(self._with_halo(self.twins[layer], halo))
                depthwise = depthwise._replace(misc=depthwise.misc.plus(self._with_halo(layer, halo).misc))
            if work.weight_lines > target.bank_depth and stop - first > _MAX_LAYERS_WITH_STREAMED_WEIGHTS:
                return
            if layout.is_always_saved(layer) or len(inside) < len(layout.readers[layer]):
                cycles = Cycles(
                    len(layer.writes) * transfer_cycles(layer.output, target),
                    layer.output.rows * target.costs.dpu.transfer_startup,
                )
                saves.append(Crossing(frame, Engine.SAVE, cycles, not layout.is_always_saved(layer)))
            reach = _input_reach(layer, lead, halo, target)
            for view, (frame, _), sources in zip(
                layer.inputs, layout.inputs[layer], layout.sources[layer], strict=False
            ):
                frames[frame] = reach.joined(frames.get(frame))
                whole = transfer_cycles(view, target)
                cycles = Cycles(
                    whole, view.rows * target.costs.dpu.transfer_startup + whole * reach.halo / view.columns
                )
                can_stay = bool(sources) and all(layout.output[source].frame is frame for source in sources)
                loads[frame, view] = (Crossing(frame, Engine.LOAD, cycles, can_stay), sources)
            loads = {key: load for key, load in loads.items() if not load[1] or layout.index[load[1][0]] < first}
            crossings = (*saves, *(crossing for crossing, _ in loads.values()))
            most_stripes = max(most_stripes, stripes(layer, target))
            columns = layout.layers[stop - 1].output.columns
            yield Span(first, stop, most_stripes, columns, work, depthwise, dict(frames), crossings)

    def _with_halo(self, layer: Layer, halo: int) -> Work:
        work = self._work[layer]
        conv, misc = (
            Cycles(whole, per_cut + whole * halo / layer.output.columns) for whole, per_cut in (work.conv, work.misc)
        )
        return work._replace(conv=conv, misc=misc)


def _work(layer: Layer, target: Target) -> Work:
    whole = compute_cycles(layer, target)
    cycles = Cycles(whole, compute_cycles(layer, target, strips=2) - whole)
    if layer.engine == Engine.MISC:
        return Work(misc=cycles)
    lines = weight_lines(layer, target)
    loading = lines * layer.output.channels + target.costs.dpu.transfer_startup * min(
        layer.output.channels, target.channel_parallel
    )
    return Work(cycles, Cycles(), lines * groups(layer.output, target), loading, ((stripes(layer, target), loading),))


def _input_reach(layer: Layer, lead: int, halo: int, target: Target) -> Reach:
    (height, width), (down, across), top, _ = layer.window
    below = ceil_div(max(0, height - top - down), target.pixel_parallel)
    above = ceil_div(max(0, top), target.pixel_parallel)
    return Reach(lead * down + below, lead * down - above, max(0, halo * across + width - across))
