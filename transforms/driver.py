"""One driver applies all rules. It keeps the worklist, removes dead nodes, carries layers and records what fired.

A rule looks at one node. It returns None, or the values that replace the node's outputs, built through its `Edit`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from vaikit.arch import Target
from vaikit.constraints.checks import one_line
from vaikit.constraints.fallbacks import is_reserved
from vaikit.ir import ops
from vaikit.ir.matching import VIEWS, OpKind, is_op
from vaikit.ir.metadata import layers_of, set_layers
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import DOMAIN, FIX_POINT, all_values, constant_value, dpu_node, is_read, remove_node, replace_value
from vaikit.records import Rewrite
from vaikit.transforms.tables import Preference, SideTables

Replacement = ir.Value | Sequence[ir.Value] | None


class Edit:
    """An edit collects the nodes that one firing builds. Only those that the rule's results need enter the graph."""

    def __init__(self, node: ir.Node, target: Target, tables: SideTables) -> None:
        self.node, self.target, self.tables = node, target, tables
        self.nodes: list[ir.Node] = []
        self.named_after = node
        self.adds_rounding = False
        self.preference = tables.preferences.get(node, Preference())

    def constant(self, array: ArrayLike, dtype: type = np.float32) -> ir.Value:
        return constant_value(np.require(array, dtype, "C"))

    def dpu(self, op: ops.DpuOp, *inputs: ir.Value | np.ndarray) -> ir.Value:
        return self.add(dpu_node(op, [self._value(each) for each in inputs]))

    def standard(self, op_type: str, inputs: Sequence[ir.Value | None], shape: Any, **attributes: Any) -> ir.Value:
        """Builds a standard node whose output has the given shape and the first input's type."""
        return self._add_typed(ir.node(op_type, inputs, attributes), shape, inputs[0].dtype if inputs[0] else None)

    def elementwise(self, op_type: str, value: ir.Value, *others: ir.Value | ArrayLike, **attributes: Any) -> ir.Value:
        """Builds a standard node whose output is like its first input. Numbers become float32 constants."""
        return self.standard(op_type, [value, *map(self._value, others)], value.shape, **attributes)

    def copy(self, node: ir.Node, inputs: Sequence[ir.Value | None], shape: Any) -> ir.Value:
        """Builds a one-output node again, on other inputs."""
        twin = ir.Node(node.domain, node.op_type, inputs, node.attributes.values())
        twin.metadata_props.update(node.metadata_props)
        return self._add_typed(twin, shape, node.outputs[0].dtype)

    def add(self, node: ir.Node) -> ir.Value:
        """Takes a one-output node that was made elsewhere."""
        self.nodes.append(node)
        return node.outputs[0]

    def _value(self, item: ir.Value | ArrayLike) -> ir.Value:
        return item if isinstance(item, ir.Value) else self.constant(item)

    def _add_typed(self, node: ir.Node, shape: Any, dtype: ir.DataType | None) -> ir.Value:
        node.outputs[0].shape = None if shape is None else ir.Shape(shape)
        node.outputs[0].type = None if dtype is None else ir.TensorType(dtype)
        return self.add(node)


RuleFunction = Callable[[ir.Node, Edit], Replacement]
Condition = Callable[[ir.Node, Target], bool]


@dataclass(frozen=True)
class Rule:
    function: RuleFunction
    ops: tuple[OpKind, ...]
    exact: bool
    when: Condition

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def description(self) -> str:
        """Reports show the first paragraph of the function's docstring."""
        return one_line((self.function.__doc__ or "").split("\n\n")[0])


def rule(*kinds: OpKind, exact: bool = True, when: Condition = lambda *_: True) -> Callable[[RuleFunction], Rule]:
    """Makes a rule for standard operators or FixPoint, given by name, and for DPU operators, given by class.

    It sees only the nodes that meet the condition `when`.
    """
    return lambda function: Rule(function, kinds, exact, when)


class Rewriter:
    """The rewriter applies sets of rules to one graph. It does not enter the bodies of that graph's own loops."""

    def __init__(self, graph: ir.Graph, target: Target) -> None:
        self._graph, self._target, self.tables = graph, target, SideTables()
        self._fired: list[Rewrite] = []
        self._nodes_of_layer = Counter(layer for node in self._graph for layer in layers_of(node))

    def apply(
        self,
        rules: Sequence[Rule],
        *,
        where: Callable[[Rule, ir.Node], bool] = lambda rule, node: True,
        backwards: bool = False,
    ) -> None:
        """Visits nodes in order, and new nodes at once. On each, the first rule that returns something fires."""
        rules_for: dict[tuple[str, str], list[Rule]] = {}
        pending = list(self._graph if backwards else reversed(self._graph))
        visited: set[ir.Node] = set()
        while pending:
            node = pending.pop()
            if node.graph is None or node in visited:
                continue
            visited.add(node)
            kind = (node.domain, node.op_type)
            if kind not in rules_for:
                rules_for[kind] = [rule for rule in rules if is_op(node, *rule.ops)]
            if rules_for[kind] and not is_reserved(node):
                new, users = self._fire_first([rule for rule in rules_for[kind] if where(rule, node)], node)
                again = [user for user in users if user in visited]
                visited.difference_update(again)
                pending += reversed([*new, *again])

    def finish(self) -> list[Rewrite]:
        """Names what is new, and returns what fired."""
        _name_new_nodes(self._graph, self.tables.stems)
        if any(node.domain == DOMAIN for node in self._graph):
            self._graph.opset_imports.setdefault(DOMAIN, 1)
        return self._fired

    def _fire_first(self, rules: Sequence[Rule], node: ir.Node) -> tuple[list[ir.Node], list[ir.Node]]:
        """Returns the new nodes, and the nodes whose inputs changed."""
        for candidate in rules:
            edit = Edit(node, self._target, self.tables)
            result = candidate.function(node, edit) if candidate.when(node, self._target) else None
            if result is None:
                for unused in edit.nodes:
                    remove_node(unused)
                continue
            users = [user for output in node.outputs for user in output.consumers()]
            replacements = [result] if isinstance(result, ir.Value) else result
            return self._commit(candidate, edit, dict(zip(node.outputs, replacements, strict=False))), users
        return [], []

    def _commit(self, fired: Rule, edit: Edit, replacements: Mapping[ir.Value, ir.Value]) -> list[ir.Node]:
        node = edit.node
        namesake, own_layers = edit.named_after, layers_of(node)
        stem = self.tables.stems.get(namesake) or next(iter(layers_of(namesake)), namesake.op_type)
        final = [self._replace(old, new, edit) for old, new in replacements.items()]
        for built in reversed(edit.nodes):
            if _is_dead(built):
                remove_node(built)
        new = [built for built in edit.nodes if not _is_dead(built)]
        self._graph.insert_before(node, new)
        removed, inherited = self._remove_dead(node)
        layers = tuple(dict.fromkeys([*inherited, *own_layers]))
        origins = frozenset[str]().union(*map(self.tables.origins_of, removed))
        # Layers that a mere reshape or transpose carries would otherwise spread to every neighbour.
        only_views = all(is_op(built, *VIEWS) for built in new)
        for built in new:
            self.tables.stems[built] = stem
            self.tables.origins[built] = origins
            self._set_layers(built, layers if only_views or not is_op(built, *VIEWS) else own_layers)
        if not new:
            self._pass_on_layers(layers, final[0])
        self._fired.append(Rewrite(fired.name, fired.description, layers, fired.exact, edit.adds_rounding))
        return new

    def _replace(self, old: ir.Value, new: ir.Value, edit: Edit) -> ir.Value:
        needs_copy = new.is_graph_output() or new.producer() is None or new.graph not in (None, self._graph)
        if old.is_graph_output() and needs_copy:
            new = edit.elementwise("Identity", new)
        replace_value(old, new)
        return new

    def _remove_dead(self, root: ir.Node) -> tuple[list[ir.Node], list[str]]:
        """Removes a node and all that only it needed. Returns them, and the layers that pass on, earliest first."""
        inherited: list[str] = []
        removed, pending = [], [root]
        while pending:
            node = pending.pop()
            if node.graph is not self._graph or not _is_dead(node):
                continue
            layers = layers_of(node)
            self._nodes_of_layer.subtract(layers)
            passes_all = not is_op(node, *VIEWS)
            inherited[:0] = [layer for layer in layers if passes_all or not self._nodes_of_layer[layer]]
            inputs = list(filter(None, node.inputs))
            remove_node(node)
            for value in inputs:
                if (producer := value.producer()) is not None:
                    pending.append(producer)
                elif value.graph is not None and value.is_initializer() and not is_read(value):
                    del value.graph.initializers[str(value.name)]
            removed.append(node)
        return removed, inherited

    def _pass_on_layers(self, layers: Iterable[str], value: ir.Value) -> None:
        """Gives layers that lost their last node to a neighbour of the value that took their place."""
        orphans = [layer for layer in layers if not self._nodes_of_layer[layer]]
        neighbours = [node for node in (value.producer(), *value.consumers()) if node and node.graph is self._graph]
        if orphans and neighbours:
            before = layers_of(neighbours[0])
            self._set_layers(neighbours[0], (*before, *orphans), before)

    def _set_layers(self, node: ir.Node, layers: Sequence[str], before: Sequence[str] = ()) -> None:
        self._nodes_of_layer.subtract(before)
        self._nodes_of_layer.update(layers)
        set_layers(node, layers)


def _is_dead(node: ir.Node) -> bool:
    return not any(map(is_read, node.outputs))


def _name_new_nodes(graph: ir.Graph, stems: dict[ir.Node, str]) -> None:
    """The first node that computes takes the layer's name; the others add their operator's."""
    new = [node for node in graph if node in stems]
    kept = [node for node in graph.all_nodes() if node not in stems]
    kept_values = [value for value in all_values(graph) if value.producer() not in stems or value.is_graph_output()]
    node_names = UniqueNames(node.name for node in kept if node.name)
    value_names = UniqueNames(value.name for value in kept_values if value.name)
    used_stems = {node.name for node in kept}
    for node in new:
        stem = stems[node]
        if stem in used_stems or is_op(node, *VIEWS, FIX_POINT, ops.Reshape):
            node.name = node_names.claim(f"{stem}/{node.op_type}")
        else:
            node.name = node_names.claim(stem)
            used_stems.add(stem)
        if not node.outputs[0].is_graph_output():
            node.outputs[0].name = value_names.claim(node.name)
        for index, value in enumerate(node.inputs):
            if value is not None and value.name is None:
                role = ("weights", "bias")[index - 1] if is_op(node, ops.Convolution) else "constant"
                value.name = value_names.claim(f"{node.name}/{role}")
                graph.register_initializer(value)
