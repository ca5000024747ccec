"""Runs machine code in file order. That is the DPU's result for any program that passes the race check."""

from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from vaikit.errors import DataError, MachineCodeError, ModelError
from vaikit.isa import Columns, decode_listing
from vaikit.sim.engines import Engines, Step
from vaikit.sim.geometry import Rows, ddr_end, operand_rows, output_rows, window_rows
from vaikit.sim.limits import find_broken_limits, find_stray_accesses
from vaikit.sim.memory import BankIds, Banks, Starts, garbage
from vaikit.sim.program import ResolvedProgram
from vaikit.xmodel import DdrTensor, DpuProgram, Graph, RegionKind, dpu_subgraphs

_Action = tuple[Callable[[Engines, Step], None], Step]


class Simulator:
    """A simulator decodes a program once, to run it often. Every run starts from the same seeded garbage."""

    def __init__(self, program: DpuProgram, seed: int = 0) -> None:
        self.program = program
        self._seed = seed
        self._target = program.target
        code = ResolvedProgram(decode_listing(program.code), self._target)
        # AMD's compiler lets the masked tail of a load hang over the end of its region.
        if problems := find_broken_limits(code) + find_stray_accesses(code, program, allow_masked=True):
            raise MachineCodeError(f"Subgraph {program.name!r} cannot be simulated: {'; '.join(problems)}.")
        ends = code.listing.columns["END"]["index"]
        if not len(ends):
            raise MachineCodeError(f"Subgraph {program.name!r} cannot be simulated: its code has no END.")
        actions = dict(_actions(code))
        self._actions = [actions[index] for index in range(ends[0]) if index in actions]
        self._used_sizes = {number: _used_size(code, program, number) for number in program.regions}

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the int8 outputs for some int8 inputs, both by tensor name."""
        _require_inputs(self.program.inputs, inputs)
        ddr = {number: self._initial_region(number) for number in self.program.regions}
        for port in self.program.inputs:
            ddr[port.region][port.address : port.address + port.size] = np.ravel(inputs[port.name])
        engines = Engines(self._target, Banks(self._target, self._seed), ddr)
        for action, step in self._actions:
            action(engines, step)
        return {
            port.name: ddr[port.region][port.address : port.address + port.size].reshape(port.shape).copy()
            for port in self.program.outputs
        }

    def _initial_region(self, number: int) -> np.ndarray:
        region, size = self.program.regions[number], self._used_sizes[number]
        if region.kind == RegionKind.CONST and len(region.data) >= size:
            return np.frombuffer(region.data, np.int8)
        memory = garbage(size, self._seed + 1 + number)
        memory[: len(region.data)] = np.frombuffer(region.data, np.int8)
        return memory


def simulate(graph: Graph, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the outputs of every DPU subgraph.

    CPU subgraphs are not run, so `inputs` must hold what they would supply.
    """
    programs = dpu_subgraphs(graph)
    if not programs:
        raise ModelError("The xmodel has no DPU subgraph. If it is only quantized, compile it first.")
    produced = {port.name for program in programs for port in program.outputs}
    needed = {port.name: port for program in programs for port in program.inputs if port.name not in produced}
    _require_inputs(tuple(needed.values()), inputs)
    outputs: dict[str, np.ndarray] = {}
    for program in programs:
        outputs |= Simulator(program).run({**outputs, **inputs})
    return outputs


def _require_inputs(ports: tuple[DdrTensor, ...], inputs: Mapping[str, np.ndarray]) -> None:
    if missing := [f"{port.name!r} (int8, shape {port.shape})" for port in ports if port.name not in inputs]:
        raise DataError(f"No data for the DPU input {', '.join(missing)}. The data has {sorted(inputs)}.")
    for port in ports:
        values = np.asarray(inputs[port.name])
        if values.dtype != np.int8:
            raise DataError(
                f"Input {port.name!r} is {values.dtype}, but the DPU takes int8: "
                f"multiply real values by 2**{port.position}, round, and clip to -128..127."
            )
        if values.shape not in (port.shape, port.shape[1:]) or values.size != port.size:
            raise DataError(f"Input {port.name!r} has the shape {values.shape}, but the DPU takes {port.shape}.")


def _used_size(code: ResolvedProgram, program: DpuProgram, region: int) -> int:
    ends = [port.address + port.size for port in (*program.inputs, *program.outputs) if port.region == region]
    for kind, jump in ((code.loads, "jump_read"), (code.saves, "jump_write")):
        ends.append(int(ddr_end(kind, jump)[kind["reg_id"] == region].max(initial=0)))
    return max(ends)


def _actions(code: ResolvedProgram) -> Iterator[tuple[int, _Action]]:
    target = code.target

    def steps(kind: Columns, **extras: Any) -> dict[int, Step]:
        columns = {name: values.tolist() for name, values in kind.items()}
        columns |= {name: _split(v, len(kind["index"])) if isinstance(v, Rows) else v for name, v in extras.items()}
        indices = columns.pop("index")
        step_type: Any = namedtuple("step_type", columns)  # type: ignore[misc]
        return dict(zip(indices, map(step_type._make, zip(*columns.values(), strict=True)), strict=True))

    def windowed(kind: Columns) -> dict[int, Step]:
        return steps(kind, input_rows=window_rows(kind, target), output_rows=output_rows(kind, target))

    by_id = [steps(kind, input_rows=operand_rows(kind, target)) for kind in code.operands]
    operands = [[each[index] for each in by_id if index in each] for index in code.elews["index"].tolist()]
    for action, found in (
        (Engines.load, steps(code.loads)),
        (Engines.save, steps(code.saves)),
        (Engines.conv, windowed(code.convs)),
        (Engines.alu, windowed(code.alus)),
        (Engines.elew, steps(code.elews, operands=operands, output_rows=output_rows(code.elews, target))),
    ):
        yield from ((index, (action, step)) for index, step in found.items())


def _split(rows: Rows, count: int) -> list[tuple[BankIds, Starts]]:
    """Returns the banks and lines of each instruction's rows."""
    bounds = np.searchsorted(rows.owner, np.arange(count + 1)).tolist()
    breaks = (np.diff(rows.owner) == 0) & ((np.diff(rows.bank) != 1) | (np.diff(rows.line) != 0))
    scattered = set(rows.owner[1:][breaks].tolist())
    return [
        (rows.bank[first:stop], rows.line[first:stop])
        if owner in scattered or first == stop
        else (range(rows.bank.item(first), rows.bank.item(first) + stop - first), rows.line.item(first))
        for owner, (first, stop) in enumerate(pairwise(bounds))
    ]
