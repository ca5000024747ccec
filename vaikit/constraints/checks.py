"""A constraint is a function whose docstring is the rule. It returns what it found, or None where the rule is met."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.ir.matching import OpKind, is_op
from vaikit.records import Reason

Predicate = Callable[[ir.Node, Target], str | None]
# A remedy that depends on the node comes with the flag that it names, if any.
Remedy = str | Callable[[ir.Node], tuple[str, str]]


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
