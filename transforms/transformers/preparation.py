"""A preparation finds what to rewrite in a model, gathers statistics for it, and then rewrites it."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.fallbacks import Fallback, fallback_of, is_mere_view, set_fallback
from vaikit.constraints.standard import CONVOLUTIONS, PRODUCTS
from vaikit.ir.matching import is_op, operand, source_behind, upstream
from vaikit.ir.metadata import joined_layers
from vaikit.ir.nodes import DOMAIN, FIX_POINT, bodies_of, remove_dead_nodes
from vaikit.records import Rewrite
from vaikit.transforms.curves import find_functions
from vaikit.transforms.transformers.attention import DpuAttention, fits_the_dpu
from vaikit.transforms.transformers.editing import Editor, Seen, scaled_layer_of
from vaikit.transforms.transformers.heads import fold_head_rotation
from vaikit.transforms.transformers.matching import Projection, attentions, is_transformer, projections
from vaikit.transforms.transformers.scaling import ScaledLayers
from vaikit.transforms.transformers.spectra import stft_as_product
from vaikit.transforms.transformers.waveforms import unfold_waveform_stacks

_DESCRIPTIONS = {
    "stft_as_product": "An STFT whose length is no power of two becomes a convolution in float, which is faster.",
    "unfold_windows": "A convolution over a waveform's frames becomes a dense layer over its windows, so that each "
    "window can have its own scale.",
    "rotate_heads": "Each head's values are rotated, in the weights on both sides, which spreads their outliers.",
    "scale_for_outliers": "The CPU scales and rotates a transformer layer's input, and scales its result, so that "
    "both fill int8's range.",
    "attention_on_dpu": "Both products of an attention run on the DPU, with one operand in the weight banks.",
}


class Preparation:
    """Making one applies the rewrites that need no data. `survey` and `measure` may then see data, before `finish`."""

    def __init__(
        self, model: ir.Model, target: Target, *, attention: bool, on_cpu: Mapping[str, Fallback | None]
    ) -> None:
        """`on_cpu` is what `left_on_cpu` found after an earlier preparation. Those layers stay as they are."""
        self.model, graph = model, model.graph
        self.rewrites: list[Rewrite] = []
        self._layers: list[ScaledLayers] = []
        self._attentions: list[DpuAttention] = []
        # A quantized source has prescribed its own scales.
        if any(is_op(node, FIX_POINT, "DequantizeLinear") for node in graph.all_nodes()):
            return
        scopes = [graph, *(bodies_of(node)[0] for node in graph if is_op(node, "Loop"))]
        if is_transformer(graph) and any(map(projections, scopes)):
            rotated = self._rewrite_without_data()
            for node in graph.all_nodes():
                if why := on_cpu.get(node.name or ""):
                    set_fallback(node, why)
            for scope in scopes:
                found = [each for each in projections(scope) if each.node.name not in on_cpu]
                _mark_readers(found, scope, target)
                self._group(found, rotated)
        if attention:
            self._attentions = [DpuAttention(each) for each in attentions(graph) if fits_the_dpu(each, target)]

    def _rewrite_without_data(self) -> set[ir.Value]:
        """Returns the values that are now rotated."""
        editor, graph, rotated = Editor(self.model), self.model.graph, set()
        by_node = {each.node: each for each in projections(graph)}
        for attention in attentions(graph):
            if (value := fold_head_rotation(editor, attention, by_node)) is not None:
                rotated.add(value)
                self._record("rotate_heads", [attention.weighing])
        for node in list(graph):
            if stft_as_product(editor, node):
                self._record("stft_as_product", [node])
        for node in unfold_waveform_stacks(editor, graph):
            self._record("unfold_windows", [node])
        for node in graph.all_nodes():
            # ONNX defines GELU with a Sum, but onnxruntime fuses it into one pass only with an Add.
            if is_op(node, "Sum") and len(node.inputs) == 2:
                node.op_type = "Add"
        remove_dead_nodes(graph)
        return rotated

    def _group(self, found: list[Projection], rotated: set[ir.Value]) -> None:
        groups: dict[tuple[ir.Value, bool], list[Projection]] = {}
        for each in found:
            groups.setdefault((each.source, each.is_convolution), []).append(each)
        for (source, _), group in groups.items():
            self._layers.append(ScaledLayers(group, is_rotated=source in rotated))

    @property
    def _parts(self) -> list[ScaledLayers | DpuAttention]:
        return [*self._layers, *self._attentions]

    @property
    def watched(self) -> list[ir.Value]:
        """These are the values that `survey` and `measure` must be shown. One in a loop has all iterations stacked."""
        return list(dict.fromkeys(value for part in self._parts for value in part.watched))

    def survey(self, seen: Seen) -> None:
        for part in self._parts:
            part.survey(seen)

    def measure(self, seen: Seen) -> None:
        for part in self._parts:
            part.measure(seen)

    def finish(self) -> list[Rewrite]:
        if not self._parts:
            return self.rewrites
        editor, graph = Editor(self.model), self.model.graph
        for each in self._attentions:
            each.rewrite(editor)
            self._record("attention_on_dpu", [each.attention.scoring, each.attention.weighing])
            self.model.opset_imports.setdefault(DOMAIN, 1)
        # The attentions' old nodes go first, so that the projections can absorb the gains that now follow them.
        remove_dead_nodes(graph)
        for layers in self._layers:
            layers.rewrite(editor)
            self._record("scale_for_outliers", [each.node for each in layers.projections])
        for scope in (*graph.subgraphs(), graph):
            remove_dead_nodes(scope)
        return self.rewrites

    def _record(self, rule: str, nodes: Iterable[ir.Node]) -> None:
        self.rewrites.append(Rewrite(rule, _DESCRIPTIONS[rule], joined_layers(nodes)))


def left_on_cpu(placed: ir.Model) -> dict[str, Fallback | None]:
    """Returns the scaled layers that placement kept off the DPU, by their nodes' first names, with its reasons."""
    return {name: fallback_of(node) for node in placed.graph.all_nodes() if (name := scaled_layer_of(node))}


def _mark_readers(found: list[Projection], graph: ir.Graph, target: Target) -> None:
    """Tells each projection what becomes of its result, since that decides how much range it needs."""
    leading = upstream(graph, lambda node: is_op(node, *PRODUCTS, *CONVOLUTIONS, "LayerNormalization", "Loop"))
    read = [function.chain.root for function in find_functions(graph, target) if function.is_gated]
    read += [operand(node) for node in graph if is_op(node, "Relu")]
    rectified = {source_behind(value, is_mere_view) for value in read}
    for each in found:
        each.is_final, each.is_rectified = leading.isdisjoint(each.node.successors()), each.result in rectified
