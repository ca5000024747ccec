"""The constraints say what the DPU can run, and why any other node is on the CPU."""

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.cpu_operators import activation_reason, family_reason
from vaikit.constraints.fallbacks import fallback_of, is_reserved
from vaikit.constraints.hardware import HARDWARE
from vaikit.constraints.standard import FORMS, TENSORS, has_dpu_form
from vaikit.ir.nodes import dpu_op
from vaikit.records import Reason

__all__ = ["cpu_reasons"]


def cpu_reasons(node: ir.Node, target: Target, *, at_an_end: bool = False) -> list[Reason]:
    """Returns all that keeps a node of a rewritten model off the DPU. An untagged, legal DPU operator has none.

    `at_an_end` says that the node does not lie between DPU layers, which changes some remedies.
    """
    why = fallback_of(node)
    if why is not None and (is_reserved(node) or dpu_op(node)):
        return [why.value]
    if dpu_op(node) is not None:
        return HARDWARE.violations(node, target)
    tensors = TENSORS.violations(node, target) if has_dpu_form(node) else []
    if activation := activation_reason(node):
        return [activation, *tensors]
    found = [*([why.value] if why else []), *FORMS.violations(node, target), *tensors]
    return found or [family_reason(node, at_an_end)]
