"""Makes tiny programs that each have one unproven form, for `vaikit probe` to try on a board."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vaikit.arch import Target, UnprovenForm
from vaikit.codegen.generator import machine_code
from vaikit.codegen.lowering import lower
from vaikit.codegen.planning.layouts import OpGraph
from vaikit.codegen.search import best_schedule
from vaikit.ir import ops
from vaikit.ir.dpu_graph import INPUT_REGION, DpuGraph, MachineCode, Step, Tensor
from vaikit.isa import Engine, decode, encode

_POSITION = 4
_COLUMNS = 8


def form_trial(form: UnprovenForm | None, target: Target) -> tuple[DpuGraph, MachineCode] | None:
    """Returns a graph and its code, which has this form and no other that is locked. None stands for no form.

    The result is None where the target cannot have the form at all.
    """
    # These two need several rows in an instruction, and an ELEW that skips banks takes every other row of a stripe.
    rows = min(target.alu_parallel, target.pixel_parallel // (2 if form == UnprovenForm.ELEW_BANK_JUMP else 1))
    if form in (UnprovenForm.FAST_MAX_POOL, UnprovenForm.ELEW_BANK_JUMP) and rows == 1:
        return None
    target = replace(target, unlocked=frozenset([form] if form else []))
    network = _Network(target)
    _NETWORKS.get(form, _every_engine)(network)
    graph = DpuGraph(form.value if form else "proven", (*network.inputs,), (network.last,), (*network.steps,))
    laid_out = OpGraph(*lower(graph, target), target)
    if form in _WIDENED:
        _widen(laid_out, _WIDENED[form])
    code = machine_code(graph, best_schedule(laid_out), target)
    return graph, _with_repeated_load(code) if form == UnprovenForm.REPEATED_LOAD else code


class _Network:
    """Each step reads the one before it, unless it is given other operands."""

    def __init__(self, target: Target) -> None:
        self.rows, self.lanes = target.pixel_parallel, target.channel_parallel
        self.inputs: list[Tensor] = []
        self.steps: list[Step] = []
        self._random = np.random.RandomState(0)

    def input(self, rows: int | None = None, columns: int = _COLUMNS, channels: int | None = None) -> "_Network":
        self.last = Tensor(f"in{len(self.inputs)}", (1, rows or self.rows, columns, channels or self.lanes), _POSITION)
        self.inputs.append(self.last)
        return self

    def then(self, op: ops.DpuOp, *others: Tensor, position: int = _POSITION) -> "_Network":
        operands, name = (self.last, *others), f"step{len(self.steps)}"
        self.last = Tensor(name, op.output_shape([tensor.shape for tensor in operands]), position)
        self.steps.append(Step(name, op, operands, self.last))
        return self

    def conv(self, op: ops.Convolution, kernel: int = 1) -> "_Network":
        channels = self.last.shape[3]
        shapes = {"weights": (1 if op.is_depthwise else channels, kernel, kernel, channels), "bias": (channels,)}
        weights, bias = (
            Tensor(f"{role}{len(self.steps)}", shape, 8, self._random.randint(-128, 128, shape).astype(np.int8))
            for role, shape in shapes.items()
        )
        return self.then(op, weights, bias)


def _every_engine(network: _Network) -> _Network:
    return network.input(2 * network.rows).conv(ops.Conv(pads=(1, 1, 1, 1)), 3).then(ops.MaxPool((2, 2), (2, 2)))


def _rectified(network: _Network) -> _Network:
    return network.input().then(ops.Identity("relu"))


def _two_sums(network: _Network) -> _Network:
    rectified = _rectified(network).last
    return network.input().then(ops.Add(), rectified).then(ops.Add(), rectified, position=_POSITION - 1)


def _gated(network: _Network) -> _Network:
    value = network.input(1, 1).then(ops.Identity("relu")).last
    return network.then(ops.HardSigmoid(), position=ops.HARD_SIGMOID_POSITIONS[0]).then(ops.Mul(), value)


def _product(network: _Network) -> _Network:
    weights = network.input(2, 2 * network.lanes).last
    return network.input(2).then(ops.BatchMatMul(), weights, position=0)


_NETWORKS: dict[UnprovenForm | None, Callable[[_Network], _Network]] = {
    UnprovenForm.FAR_DDR_STRIDE: lambda n: n.input(channels=4096).then(ops.Slice((0, 0, 0), (n.rows, _COLUMNS, 64))),
    UnprovenForm.WIDE_CONV_STRIDE: lambda n: n.input(8 * n.rows, 64).conv(ops.Conv((8, 8)), 8),
    UnprovenForm.ELEW_BANK_JUMP: lambda n: n.input(2 * n.rows).then(ops.Add(), n.last).conv(ops.Conv((2, 2)), 2),
    UnprovenForm.FAST_MAX_POOL: lambda n: n.input().then(ops.MaxPool((1, 1))),
    UnprovenForm.MAX_POOL_ROW_OFFSET: lambda n: n.input(2 * n.rows).then(ops.MaxPool((3, 3), (2, 2), (1, 1, 1, 1))),
    UnprovenForm.WIDE_LOAD_PITCH: _rectified,
    UnprovenForm.WIDE_SAVE_PITCH: _rectified,
    UnprovenForm.WIDE_CONV_PITCH: lambda n: _rectified(n).conv(ops.Conv(pads=(1, 1, 1, 1)), 3),
    UnprovenForm.WIDE_ALU_PITCH: lambda n: n.input(channels=16 * n.lanes).conv(ops.DepthwiseConv(pads=(1,) * 4), 3),
    UnprovenForm.MIXED_ELEW_PITCH: _two_sums,
    UnprovenForm.MISC_HAZARD: _gated,
    UnprovenForm.COMPUTED_CONV_WEIGHTS: _product,
}

# The generator would choose these pitches only in larger graphs. True stands for an output, False for an input.
_WIDENED: dict[UnprovenForm | None, bool] = {
    UnprovenForm.WIDE_LOAD_PITCH: False,
    UnprovenForm.WIDE_SAVE_PITCH: True,
    UnprovenForm.WIDE_CONV_PITCH: True,
    UnprovenForm.MIXED_ELEW_PITCH: True,
}


def _widen(graph: OpGraph, at_output: bool) -> None:
    """Leaves an unused line after each pixel of the first operation's input or output."""
    narrow = graph.output[graph.ops[0]] if at_output else graph.inputs[graph.ops[0]][0]
    wide = narrow._replace(layout=replace(narrow.layout, pitch=narrow.layout.pitch + 1))
    for op in graph.ops:
        graph.inputs[op] = [wide if operand == narrow else operand for operand in graph.inputs[op]]
        graph.output[op] = wide if graph.output[op] == narrow else graph.output[op]


def _with_repeated_load(code: MachineCode) -> MachineCode:
    """Loads the wrong pixels just before the right ones, to the same lines."""
    program = decode(code.code)
    index = next(i for i, each in enumerate(program) if each.name == "LOAD" and each.fields["reg_id"] == INPUT_REGION)
    fields = program[index].fields
    wrong = fields | {"ddr_addr": fields["ddr_addr"] + fields["channel"], "dpdby": 1 << Engine.LOAD}
    program.insert(index, replace(program[index], fields=wrong))
    return replace(code, code=encode(program), step_of_instruction=(0, *code.step_of_instruction))
