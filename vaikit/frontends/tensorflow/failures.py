"""Says which nodes cannot be converted, and why."""

from collections.abc import Mapping

import tensorflow as tf

from vaikit.errors import ModelError
from vaikit.frontends.advice import binding_flag
from vaikit.frontends.emitters import EMITTERS
from vaikit.frontends.tensorflow import graph_def
from vaikit.frontends.tensorflow.bound import PYTHON_CALLS
from vaikit.frontends.tensorflow.fix_neuron import FIX_NEURON
from vaikit.frontends.tensorflow.lowering import COMPLEX_HANDLERS, GENERIC_HANDLERS, HANDLERS
from vaikit.frontends.tensorflow.naming import layer_of, title
from vaikit.frontends.tensorflow.nodes import TfNode
from vaikit.frontends.tensorflow.program import STRUCTURAL


def first_line(error: BaseException) -> str:
    """Returns TensorFlow's reason, without the dump of the node that surrounds it."""
    lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines() if line.strip()]
    if lines and lines[0].startswith("Graph execution error"):
        lines = [line for line in lines if not line.startswith(("Graph exec", "Detected at", "Node:", "File "))]
    reason = (lines[0] if lines else type(error).__name__).partition(" for '{{node")[0].rstrip(".")
    return reason.replace("{{node ", "'").replace("}}", "'")


def is_known(op: str) -> bool:
    return any(op in table for table in (HANDLERS, COMPLEX_HANDLERS, GENERIC_HANDLERS, EMITTERS, STRUCTURAL))


def missing_form(node: TfNode) -> str | None:
    """Says why the node cannot be converted, whatever its inputs."""
    binding = binding_flag(title(node))
    if node.op in STRUCTURAL or node.op in GENERIC_HANDLERS or node.op == "Placeholder":
        return None
    if node.op in PYTHON_CALLS:
        return (
            f"it calls a Python function, and the file keeps only a token for that; give it with {binding}, or with "
            f"{binding_flag(title(node), 'gather_tree')} if it is a beam search's back-trace"
        )
    if node.op == FIX_NEURON:
        return "it has no fixed position; give the quantize_eval_model.pb that vai_q_tensorflow writes"
    if graph_def.op_def(node.op) is None:
        return f"it is a custom operator; give a NumPy function for it with {binding}"
    if tf.string in graph_def.all_types(node.definition):
        return "it works on text or encoded files; leave it out with --outputs, or with --inputs and --shape"
    if graph_def.is_complex(node.definition) and is_known(node.op) and node.op not in COMPLEX_HANDLERS:
        return "vaikit has no form of it for complex numbers; apply it to their real and imaginary parts"
    if not is_known(node.op):
        return f"vaikit has no form of it; leave it out with --inputs or --outputs, or give one with {binding}"
    return None


def refusal(failures: Mapping[TfNode, str]) -> ModelError:
    lines = []
    for node, reason in failures.items():
        place = "" if layer_of(node) == title(node) else f" in {node.layer!r}"
        lines.append(f"  {title(node)!r} ({node.op.strip('<>')}){place}: {reason}.")
    count = "1 node" if len(lines) == 1 else f"{len(lines)} nodes"
    return ModelError("\n".join([f"{count} of the model cannot be converted:", *lines]))
