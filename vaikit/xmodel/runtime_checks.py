"""Checks an xmodel for whatever would make the board's runtime (VART) or its reader (XIR) abort or copy wrong bytes."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations, permutations

from vaikit.arch.target import DEFAULT_CLOCK_MHZ
from vaikit.errors import ModelError, VaikitError
from vaikit.isa import decode_listing, estimate
from vaikit.xmodel.attributes import AttrType
from vaikit.xmodel.graph import Graph, Op, XirSubgraph, XirTensor
from vaikit.xmodel.program import DpuProgram, RegionKind, RuntimeCheckError, Wiring, read_program, require

_TIMEOUT_SECONDS = 10

_DPU_SUBGRAPH_ATTRIBUTES = {
    "mc_code": AttrType.BYTES,
    "dpu_name": AttrType.STRING,
    "dpu_fingerprint": AttrType.UINT64,
    "reg_id_to_size": AttrType.INT32_MAP,
    "reg_id_to_context_type": AttrType.STRING_MAP,
    "reg_id_to_context_type_v2": AttrType.STRING_MAP,
    "reg_id_to_hw_segment": AttrType.STRING_MAP,
    "runner": AttrType.STRING_MAP,
    "workload": AttrType.UINT64,
    "children_topological_sort": AttrType.STRING_LIST,
}
_PLACEMENT_ATTRIBUTES = dict.fromkeys(("reg_id", "ddr_addr", "location"), AttrType.INT32)
_OPTIONAL_ATTRIBUTES = {
    "workload_on_arch": AttrType.UINT64,
    "stride": AttrType.INT32_LIST,
    "fix_point": AttrType.INT32,
}


def runtime_problems(graph: Graph, clock_mhz: int = DEFAULT_CLOCK_MHZ) -> list[str]:
    """Lists every way in which a compiled graph would fail on the runtime of a board whose DPU has this clock."""
    if problems := list(graph.structure_problems()):
        return problems
    if graph.root is None or not graph.root.children:
        return ["the graph is not cut into subgraphs, so it has not been compiled"]
    problems = list(_tree_problems(graph, graph.root))
    wiring = Wiring(graph)
    for subgraph in graph.root.children:
        problems += _attribute_problems(subgraph, {"device": AttrType.STRING})
        if subgraph.get("device") == "DPU":
            problems += _dpu_subgraph_problems(subgraph, wiring, clock_mhz)
    return list(dict.fromkeys(problems))


def _tree_problems(graph: Graph, root: XirSubgraph) -> Iterator[str]:
    for kind, names in (
        ("tensors", [op.output.name for op in graph.ops]),
        ("children of the root", [child.name for child in root.children]),
    ):
        yield from (f"{count} {kind} are named {name!r}" for name, count in Counter(names).items() if count > 1)
    for subgraph in root.walk():
        if bool(subgraph.op_names) == bool(subgraph.children):
            yield f"subgraph {subgraph.name!r} must list either operators or children"
    homes = Counter(root.all_op_names())
    for op in graph.ops:
        if homes[op.name] != 1:
            yield f"operator {op.name!r} is in {homes[op.name]} leaf subgraphs, not in one"
    try:
        if [op.name for op in graph.sorted_ops()] != [op.name for op in graph.ops]:
            yield "an operator comes before one that feeds it, and the file is read in one pass"
        graph.sorted_subgraphs()
    except ModelError:
        yield "operators or subgraphs feed each other in a cycle"


def _attribute_problems(element: XirSubgraph | XirTensor, required: dict[str, AttrType]) -> Iterator[str]:
    present = {name: kind for name, kind in _OPTIONAL_ATTRIBUTES.items() if name in element.attributes}
    for name, expected in (required | present).items():
        try:
            require(element, name, expected)
        except RuntimeCheckError as error:
            yield error.problem


def _dpu_subgraph_problems(subgraph: XirSubgraph, wiring: Wiring, clock_mhz: int) -> list[str]:
    stored = [op for name in subgraph.all_op_names() if (op := wiring.ops[name]).type != "download"]
    problems = list(_attribute_problems(subgraph, _DPU_SUBGRAPH_ATTRIBUTES))
    for op in stored:
        problems += _attribute_problems(op.output, _PLACEMENT_ATTRIBUTES)
    if problems:
        return problems
    try:
        program = read_program(subgraph, wiring)
    except RuntimeCheckError as error:
        return [error.problem]
    found = (
        *_layout_problems(subgraph),
        *_region_problems(subgraph, program, stored),
        *_port_problems(program),
        *_code_problems(program, clock_mhz),
    )
    return [f"subgraph {subgraph.name!r}: {problem}" for problem in found]


def _layout_problems(subgraph: XirSubgraph) -> Iterator[str]:
    if "run" not in subgraph.get("runner"):
        yield 'its runner attribute has no "run" library'
    if not subgraph.children or any(child.children for child in subgraph.children):
        yield "it must have children, all of them leaves"
    if not set(subgraph.get("children_topological_sort")) <= {child.name for child in subgraph.children}:
        yield "children_topological_sort names a subgraph that is not its child"


def _code_problems(program: DpuProgram, clock_mhz: int) -> Iterator[str]:
    if not program.code:
        yield "its mc_code is empty"
    try:
        seconds = estimate(decode_listing(program.code), program.target).cycles / (clock_mhz * 1e6)
    except VaikitError as error:
        yield str(error)
        return
    if seconds > _TIMEOUT_SECONDS:
        yield f"it would take about {seconds:.0f} seconds, and a call times out after {_TIMEOUT_SECONDS}"


def _region_problems(subgraph: XirSubgraph, program: DpuProgram, stored: list[Op]) -> Iterator[str]:
    used_by_ports = {port.region for port in (*program.inputs, *program.outputs)}
    for number, region in program.regions.items():
        if region.size == 0:
            yield f"region {number} has size 0"
        if region.kind == RegionKind.INTERFACE and number not in used_by_ports:
            yield f"INTERFACE region {number} holds no input or output"
        if region.kind != RegionKind.INTERFACE and number in used_by_ports:
            yield f"region {number} holds an input or output, but is shared between runners as {region.kind}"
        if region.kind == RegionKind.CONST and len(region.data) != region.size:
            yield f"region {number} is declared as {region.size} bytes but holds {len(region.data)}"
    coarse_kinds = {
        f"REG_{number}": "CONST" if region.kind == RegionKind.CONST else "DATA"
        for number, region in program.regions.items()
    }
    if subgraph.get("reg_id_to_context_type") != coarse_kinds:
        yield "reg_id_to_context_type disagrees with reg_id_to_context_type_v2"
    for op in stored:
        tensor = op.output
        if tensor.get("location") == 0:
            continue
        home = program.regions.get(tensor.get("reg_id"))
        if home is None:
            yield f"tensor {tensor.name!r} lies in region {tensor.get('reg_id')}, which is not declared"
        elif not 0 <= tensor.get("ddr_addr") < home.size:
            yield f"tensor {tensor.name!r} starts outside region {tensor.get('reg_id')}"
        if not tensor.shape or 0 in tensor.shape:
            yield f"tensor {tensor.name!r} has the shape {tensor.shape}, but the runtime divides by its first axis"


def _port_problems(program: DpuProgram) -> Iterator[str]:
    ports = (*program.inputs, *program.outputs)
    for port in ports:
        if port.shape[0] != 1:
            yield f"{port.name!r} has the shape {port.shape}, but the runtime overwrites axis 0 with 1"
    for short, long in permutations(ports, 2):
        if short.name in long.name:
            yield f"the name {long.name!r} contains {short.name!r}, and the runtime matches buffers by substring"
    for one, other in combinations(program.inputs, 2):
        if one.region == other.region and -one.size < one.address - other.address < other.size:
            yield f"inputs {one.name!r} and {other.name!r} overlap in DDR"
