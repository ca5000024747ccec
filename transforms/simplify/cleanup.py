"""Changes a graph by what the analysis found: constants folded, and idle, repeated and dead nodes removed."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.evaluate import RANDOM_OPS
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.matching import is_op
from vaikit.ir.metadata import joined_layers, layers_of, position_of, set_layers
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import bodies_of, constant_value, is_python, is_read, remove_dead_nodes, remove_node, replace_value
from vaikit.records import Rewrite
from vaikit.transforms.simplify.loops import hoist_invariants, redirect

_IDLE_IF_SHAPE_IS_KEPT = frozenset({"Reshape", "Flatten", "Squeeze", "Expand", "Tile", "Split"})
_LARGEST_CONSTANT_COMPARED = 64


class Cleanup:
    def __init__(self, main: ir.Graph, facts: ShapeAnalysis) -> None:
        self.rewrites: list[Rewrite] = []
        self._main = main
        self._facts = facts
        self._constant_names = UniqueNames(main.initializers)
        self._merged_layers: dict[ir.Node, list[str]] = {}

    def clean(self, graph: ir.Graph) -> None:
        seen: dict[Hashable, ir.Node] = {}
        pending = list(reversed(graph))
        while pending:
            node = pending.pop()
            for value in node.outputs:
                self._facts.state(value)
            if is_op(node, "If") and (branch := self._facts.taken_branch(node)) is not None:
                pending.extend(reversed(self._inline(node, branch)))
            elif bodies_of(node):
                self._clean_bodies(node, seen)
            elif not (self._fold(node) or self._bypass(node)):
                self._fix_reshape(node)
                self._merge(node, seen)
        while self._merged_layers:  # Once for each node, however many were merged into it.
            node, layers = self._merged_layers.popitem()
            set_layers(node, (*layers_of(node), *layers))

    def _clean_bodies(self, node: ir.Node, seen: dict[Hashable, ir.Node]) -> None:
        if not is_op(node, "If", "Loop", "Scan"):
            return
        for body in bodies_of(node):
            for value in body.inputs:
                self._facts.state(value)
            self._lift_constants(body)
            self.clean(body)
            remove_dead_nodes(body)
        if node.op_type == "If":
            return
        hoisted = hoist_invariants(node, self._facts)
        if hoisted:
            description = f"Work that is the same in every iteration of {node.name} runs once, before the loop"
            self.rewrites.append(Rewrite("hoist_loop_invariants", description, joined_layers(hoisted)))
        for moved in hoisted:
            self._merge(moved, seen)

    def _lift_constants(self, graph: ir.Graph) -> None:
        """All constants live in the main graph, where any node can read them wherever it is moved."""
        for value in list(graph.initializers.values()):
            if value.is_graph_output():
                redirect(value, value)
            self._register(graph.initializers.pop(value.name or ""))

    def _register(self, value: ir.Value) -> ir.Value:
        value.name = self._constant_names.claim(value.name or "constant")
        self._main.register_initializer(value)
        return value

    def _inline(self, node: ir.Node, branch: ir.Graph) -> list[ir.Node]:
        """Puts the branch's nodes in the place of the If, and gives them."""
        assert node.graph is not None
        self._lift_constants(branch)
        results, moved = list(branch.outputs), list(branch)
        branch.outputs.clear()
        branch.remove(moved)
        node.graph.insert_before(node, moved)
        for old, new in zip(node.outputs, results, strict=True):
            self._replace(old, new)
        remove_node(node)
        return moved

    def _fold(self, node: ir.Node) -> bool:
        constants = [self._facts[value].constant for value in node.outputs]
        if any(constant is None for constant in constants):
            return False
        if node.op_type == "Identity" and node.inputs[0] is not None and node.inputs[0].const_value is not None:
            return node.outputs[0].is_graph_output() or self._bypass(node)
        for value, constant in zip(node.outputs, constants, strict=True):
            assert constant is not None
            name = f"{value.name}/constant" if value.is_graph_output() else value.name
            redirect(value, self._register(constant_value(constant, name)))
        remove_node(node)
        return True

    def _bypass(self, node: ir.Node) -> bool:
        source = node.inputs[0] if node.inputs else None
        if source is None or node.domain or not self._is_idle(node) or position_of(node.outputs[0]) is not None:
            return False
        if node.op_type != "Identity" or not node.outputs[0].is_graph_output() or _can_be_output(source, node.graph):
            self._replace(node.outputs[0], source)
            remove_node(node)
        return True

    def _is_idle(self, node: ir.Node) -> bool:
        if any(map(is_read, node.outputs[1:])):
            return False
        source, result = self._facts[node.inputs[0]], self._facts[node.outputs[0]]
        keeps_shape = source.dims is not None and source.dims == result.dims and None not in source.dims
        settings = [self._facts[value].constant for value in node.inputs[1:]]
        match node.op_type:
            case "Identity":
                return True
            case "Dropout":
                return len(settings) < 2 or node.inputs[2] is None or (settings[1] is not None and not settings[1])
            case "Cast":
                return source.dtype is not None and source.dtype == result.dtype
            case "Concat" | "Sum" | "Mean" | "Max" | "Min":
                return len(node.inputs) == 1
            case "Transpose":
                order = node.attributes.get_ints("perm")
                return order is not None and list(order) == sorted(order)
            case "Pad":
                return bool(settings) and settings[0] is not None and not settings[0].any()
            case "Slice":
                forward = len(settings) < 4 or (settings[3] is not None and bool((settings[3] > 0).all()))
                return keeps_shape and forward
        return keeps_shape and node.op_type in _IDLE_IF_SHAPE_IS_KEPT

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        """Where `old` is an output, `new` takes its place and name if it can."""
        if self._facts[new].size is None and self._facts[old].size is not None and new.producer() is not None:
            self._facts.state(new, like=old)
        if old.is_graph_output() and _can_be_output(new, old.graph):
            replace_value(old, new)
        else:
            redirect(old, new)

    def _fix_reshape(self, node: ir.Node) -> None:
        """A computed shape with at most one unknown size becomes a constant, which frees it from what it read."""
        if not is_op(node, "Reshape") or self._facts[node.inputs[1]].constant is not None:
            return
        dims = self._facts[node.outputs[0]].dims
        sizes = [size if isinstance(size, int) else -1 for size in dims or ()]
        if dims is not None and sizes.count(-1) <= 1 and 0 not in sizes:
            node.replace_input_with(1, self._register(constant_value(np.array(sizes, np.int64), f"{node.name}/shape")))

    def _merge(self, node: ir.Node, seen: dict[Hashable, ir.Node]) -> None:
        key = self._key(node)
        first = node if key is None else seen.setdefault(key, node)
        if first is node:
            return
        self._merged_layers.setdefault(first, []).extend(layers_of(node))
        for old, new in zip(node.outputs, first.outputs, strict=True):
            self._replace(old, new)
        remove_node(node)

    def _key(self, node: ir.Node) -> Hashable | None:
        """The key is equal for nodes that compute the same."""
        if node.op_type in RANDOM_OPS or is_python(node) or not node.inputs:
            return None
        attributes = []
        for name, attribute in sorted(node.attributes.items()):
            content = attribute.value
            if attribute.type == ir.AttributeType.TENSOR:
                content = (content.dtype, repr(content.numpy().tolist()))
            attributes.append((name, tuple(content) if isinstance(content, list) else content))
        outputs = tuple((value.name == "", position_of(value)) for value in node.outputs)
        return (node.domain, node.op_type, tuple(map(self._input_key, node.inputs)), tuple(attributes), outputs)

    def _input_key(self, value: ir.Value | None) -> Hashable:
        constant = self._facts[value].constant
        if value is None or constant is None or constant.size > _LARGEST_CONSTANT_COMPARED:
            return value
        return (constant.dtype, constant.shape, constant.tobytes(), position_of(value))


def _can_be_output(value: ir.Value, graph: ir.Graph | None) -> bool:
    producer = value.producer()
    return producer is not None and producer.graph is graph and not value.is_graph_output()
