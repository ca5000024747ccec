"""A constraint is a function whose docstring is the rule. It returns what it found, or None where the rule is met."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.ir.nodes import DOMAIN, FIX_POINT, constant_of
from vaikit.ir.ops import OPS_BY_NAME, DpuOp
from vaikit.records import Reason

# A standard operator's name, or a class of DPU operators.
OpKind = str | type[DpuOp]
Predicate = Callable[[ir.Node, Target], str | None]
# A remedy that depends on the node comes with the flag that it names, if any.
Remedy = str | Callable[[ir.Node], tuple[str, str]]


def is_op(node: ir.Node | None, *kinds: OpKind) -> bool:
    if node is None:
        return False
    if node.domain == "" or (node.domain, node.op_type) == (DOMAIN, FIX_POINT):
        return node.op_type in kinds
    op_class = OPS_BY_NAME.get(node.op_type) if node.domain == DOMAIN else None
    return op_class is not None and is_kind(op_class, kinds)


def is_kind(op_class: type[DpuOp], kinds: Iterable[OpKind]) -> bool:
    return any(isinstance(kind, type) and issubclass(op_class, kind) for kind in kinds)


def computed_operands(node: ir.Node) -> list[ir.Value]:
    """Returns the inputs that are not constants, with repeats: x * x has two."""
    return [value for value in node.inputs if value is not None and value.const_value is None]


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Returns an input that the operator requires."""
    value = node.inputs[index]
    if value is None:
        raise ValueError(f"{node.name} lacks input {index}")
    return value


def constant_operand(node: ir.Node) -> np.ndarray | None:
    return next((array for value in node.inputs if (array := constant_of(value)) is not None), None)


def source_behind(value: ir.Value, passes: Callable[[ir.Node], bool]) -> ir.Value:
    """Follows first inputs back through the nodes that `passes` accepts."""
    while (node := value.producer()) is not None and passes(node):
        value = operand(node)
    return value


def readers_beyond(value: ir.Value, passes: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """Returns the nodes that read the value, directly or through the nodes that `passes` accepts."""
    reached = list(value.consumers())
    for node in reached:
        if passes(node):
            reached += [user for output in node.outputs for user in output.consumers() if user not in reached]
    return [node for node in reached if not passes(node)]


def one_line(docstring: str | None) -> str:
    return " ".join((docstring or "").split())


def shape_text(value: ir.Value) -> str:
    if value.shape is None:
        return "of unknown rank"
    return "x".join(str(size) if isinstance(size, int) else "?" for size in value.shape) or "a scalar"


@dataclass(frozen=True)
class Constraint:
    check: Predicate
    ops: tuple[OpKind, ...]
    """This is empty for a constraint on every operator."""
    cause: str
    remedy: Remedy
    is_benign: bool

    @property
    def rule(self) -> str:
        return one_line(self.check.__doc__)

    def violation(self, node: ir.Node, target: Target) -> Reason | None:
        found = self.check(node, target) if not self.ops or is_op(node, *self.ops) else None
        if found is None:
            return None
        remedy, flag = (self.remedy, "") if isinstance(self.remedy, str) else self.remedy(node)
        return Reason(self.cause, self.rule, found, remedy, self.is_benign, flag)


@dataclass
class ConstraintSet:
    constraints: list[Constraint] = field(default_factory=list)

    def add(
        self, *ops: OpKind, cause: str, remedy: Remedy, is_benign: bool = False
    ) -> Callable[[Predicate], Predicate]:
        def register(check: Predicate) -> Predicate:
            self.constraints.append(Constraint(check, ops, cause, remedy, is_benign))
            return check

        return register

    def violations(self, node: ir.Node, target: Target) -> list[Reason]:
        return [reason for constraint in self.constraints if (reason := constraint.violation(node, target))]
