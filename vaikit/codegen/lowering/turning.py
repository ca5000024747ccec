"""Turns flat maps on their side, so that their long axis fills the engines' rows."""

import math
from collections.abc import Sequence
from dataclasses import replace

from vaikit.arch import Target
from vaikit.codegen.geometry import compute_cycles, rows_at_once, transfer_cycles, window_fits
from vaikit.codegen.layers import Layer, Parameters, Window, producers_of, readers_of
from vaikit.codegen.views import View

# Turned rows are scattered in DDR, so turning has to be clearly faster.
_HANDICAP = 1.15


def turn_flat_maps(layers: Sequence[Layer], target: Target) -> list[Layer]:
    """Neighbours that lie differently meet in DDR, so runs of layers are turned together, by dynamic programming."""
    producers = producers_of(layers)
    readers = readers_of(producers)
    turned_parameters: dict[Parameters, Parameters] = {}
    totals = [0.0, 0.0]
    steps: list[list[tuple[Layer, int]]] = []
    for layer in layers:
        forms = [layer, _turned(layer, turned_parameters)]
        handed = (view for view, sources in zip(forms[1].inputs, producers[layer], strict=False) if sources)
        switching = 2 * sum(transfer_cycles(view, target) for view in handed)
        step, reached = [], []
        for is_turned, form in enumerate(forms):
            outside = [view for view, sources in zip(form.inputs, producers[layer], strict=False) if not sources]
            transfers = sum(
                transfer_cycles(view, target) for view in (*outside, *(() if readers[layer] else form.writes))
            )
            cycles = (compute_cycles(form, target) + transfers) * (_HANDICAP if is_turned else 1)
            if is_turned and not _can_turn(layer, form, target):
                cycles = math.inf
            total, before = min((totals[before] + switching * (before != is_turned), before) for before in (0, 1))
            reached.append(total + cycles)
            step.append((form, before))
        totals = reached
        steps.append(step)
    chosen, is_turned = [], totals.index(min(totals))
    for step in reversed(steps):
        form, is_turned = step[is_turned]
        chosen.append(form)
    return chosen[::-1]


def _can_turn(layer: Layer, turned: Layer, target: Target) -> bool:
    return (
        all(map(_is_plain, (*layer.inputs, *layer.writes)))
        and rows_at_once(turned, target) > 0
        and window_fits(turned, target)
    )


def _is_plain(view: View) -> bool:
    """It is not ragged, and no two of its pixels overlap in DDR."""
    strides = ((view.rows, view.row_stride), (view.columns, view.column_stride))
    return not (
        view.bounds or view.row_bounds or any(count > 1 and stride < view.channels for count, stride in strides)
    )


def _turned(layer: Layer, known: dict[Parameters, Parameters]) -> Layer:
    window, parameters = layer.window, layer.parameters
    if parameters:
        parameters = known.setdefault(parameters, parameters.swapped())
    return replace(
        layer,
        inputs=tuple(view.swapped() for view in layer.inputs),
        output=layer.output.swapped(),
        mirrors=tuple(view.swapped() for view in layer.mirrors),
        window=Window(window.kernel[::-1], window.strides[::-1], window.left, window.top),
        parameters=parameters,
    )
