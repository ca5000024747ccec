"""Finds the names under which the user knows a node."""

import itertools
import re
from collections.abc import Sequence

from vaikit.frontends.tensorflow.nodes import TfNode

# Scopes that TensorFlow opens by itself, inside the user's.
_LOWERED = re.compile(r"(?:^|(?<=/))(?:Func|(?:Stateful)?PartitionedCall(?:_\d+)?|(?:body|cond|then|else)/_\d+)/")
_CONTROL = re.compile(r"(while|cond)(_\d+)?")
_HELPER = re.compile(
    r"(Tensordot|batchnorm|moments|einsum|embedding_lookup|convolution|Conv1D|depthwise|Gelu|TensorArray\w*)(_\d+)?"
)


def title(node: TfNode) -> str:
    """Returns the node's name, without the scopes that calls and lowering add, and with no scope said twice."""
    parts = _LOWERED.sub("", node.name).split("/")
    for length in range(len(parts) // 2, 0, -1):
        for start in range(len(parts) - 2 * length):
            if parts[start : start + length] == parts[start + length : start + 2 * length]:
                del parts[start : start + length]
    return "/".join(parts)


def layer_of(node: TfNode) -> str:
    return node.layer or title(node)


def assign_layers(nodes: Sequence[TfNode]) -> None:
    """A node's layer is the scope that the user opened around it or, with no such scope, the node itself."""
    scopes = {node: _scope(title(node).split("/")) for node in nodes}
    # Keras puts the model's name before every layer's.
    nested = [scope for node, scope in scopes.items() if node.inputs and len(scope) > 1]
    tops = {scope[0] for scope in nested}
    if len(tops) == 1 and 2 * len(nested) > sum(bool(node.inputs) for node in nodes):
        prefix = f"{tops.pop()}/"
        scopes = {node: _scope(title(node).removeprefix(prefix).split("/")) for node in nodes}
    for node, scope in scopes.items():
        node.layer = "/".join(scope)


def _scope(parts: list[str]) -> list[str]:
    scope = list(itertools.takewhile(lambda part: not _HELPER.fullmatch(part), parts[:-1]))
    if len(scope) > 1 and scope[-1] == "conv1d" and scope[-2].startswith("conv"):  # Older versions' helper.
        scope.pop()
    named = [part for part in scope if not _CONTROL.fullmatch(part)]
    return named or parts[: len(scope) + 1]
