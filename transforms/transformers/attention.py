"""Both products of an attention go to the DPU, each for all heads in one call, with the softmax between on the CPU.

The softmax is split: the DPU weighs the values by exp(score - the row's maximum), which fills int8's range in every
row, and the CPU divides the small result by the row's sum. Keys and values are centred first, which leaves the result
as it is. Both lose their mean over the calibration data, which the DPU can take off as it writes them. Values
then also lose each input's own mean, which stands in for those whose small weights round to zero.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.contraction import contraction_of
from vaikit.constraints.fallbacks import Fallback, is_reserved, set_fallback
from vaikit.constraints.hardware import MAX_CHANNEL_GROUPS
from vaikit.ir import ops
from vaikit.ir.builder import rank
from vaikit.ir.matching import computed_operands, is_op, only_local_reader, operand
from vaikit.ir.nodes import constant_of, dpu_node, known_shape, static_shape
from vaikit.ir.shift_limits import MAX_CUT
from vaikit.transforms.building.views import view_of
from vaikit.transforms.transformers.editing import LARGEST, Editor, Seen, giving, maker, taking
from vaikit.transforms.transformers.matching import Attention, channel_affine

_HEADROOM, _VALUE_HEADROOM = 1.2, 1.4
# A score this far below its row's maximum has no weight in int8, so it may saturate.
_LEAST_SCORE_RANGE = 8
_WEIGHED_QUERIES = 128
# One key at full weight gives back its value at this shift. Many keys give far more, so the product is made at several
# shifts, about this many bits apart, and each result is read at the finest that did not saturate.
_FINEST_CUT, _BITS_BETWEEN_CUTS = 7, 4
_TINY = np.float32(1e-20)


@dataclass(frozen=True)
class HeadTensor:
    """A head tensor is one of a product's inputs, with the order that gives (*heads, token, channel)."""

    product: ir.Node
    side: int
    order: tuple[int, ...]

    @property
    def value(self) -> ir.Value:
        return operand(self.product, self.side)

    @property
    def sizes(self) -> tuple[int, int, int]:
        *heads, tokens, channels = (known_shape(self.value)[axis] for axis in self.order)
        return math.prod(heads), tokens, channels

    def read(self, seen: Seen) -> np.ndarray:
        return seen[self.value].transpose(self.order).reshape(self.sizes)


def operands_of(attention: Attention) -> tuple[HeadTensor, HeadTensor, HeadTensor, tuple[int, ...]] | None:
    """Returns the queries, the keys, the values, and the order that makes the result from (*heads, token, channel)."""
    products = (attention.scoring, attention.weighing)
    if not all(static_shape(value) for node in products for value in (*node.inputs, *node.outputs)):
        return None
    scoring, weighing = map(contraction_of, products)
    scores = known_shape(attention.softmax.outputs[0])
    if scoring is None or weighing is None or len(scoring.output) < 2 or len(weighing.operands[0]) < 2:
        return None
    if attention.softmax.attributes.get_int("axis", -1) not in (-1, len(scores) - 1):
        return None
    if any(is_op(node, "Transpose") for node in (*attention.steps, *attention.after)):
        return None

    def arranged(product: ir.Node, terms: Sequence[str], side: int, letters: str) -> HeadTensor | None:
        is_whole = sorted(terms[side]) == sorted(letters)
        return HeadTensor(product, side, tuple(map(terms[side].index, letters))) if is_whole else None

    *heads, query, key = list(scoring.output)
    summed = "".join(set(scoring.operands[0]) - set(scoring.output))
    side = int(query in scoring.operands[1])
    queries = arranged(products[0], scoring.operands, side, "".join((*heads, query, summed)))
    keys = arranged(products[0], scoring.operands, 1 - side, "".join((*heads, key, summed)))
    *heads, query, key = list(weighing.operands[0])
    channel = "".join(set(weighing.output) - set(weighing.operands[0]))
    values = arranged(products[1], weighing.operands, 1, "".join((*heads, key, channel)))
    result = [*heads, query, channel]
    if not (queries and keys and values) or len(summed) != 1 or sorted(result) != sorted(weighing.output):
        return None
    weights = (attention.softmax, *attention.after)[-1].outputs[0]
    sizes = (*queries.sizes[:2], keys.sizes[1])
    if weights is not products[1].inputs[0] or not values.sizes[:2] == keys.sizes[:2] == sizes[::2]:
        return None
    if scores[-1] != sizes[2] or not math.prod(scores) == math.prod(known_shape(weights)) == math.prod(sizes):
        return None
    return queries, keys, values, tuple(map(result.index, weighing.output))


def fits_the_dpu(attention: Attention, target: Target) -> bool:
    """The steps on the scores must not mind the shift of each row that centring the keys makes."""
    found = operands_of(attention)
    inner = (attention.scoring, *attention.steps, attention.softmax, *attention.after)
    if found is None or any(map(is_reserved, (*inner, attention.weighing))):
        return False
    if any(is_op(step, "Mul", "Div") and _factor(step) is None for step in attention.steps):
        return False
    if not all(only_local_reader(node.outputs[0]) for node in (attention.scoring, *attention.steps)):
        return False
    if not all(is_op(operand(node).producer(), "IsNaN") for node in attention.after if is_op(node, "Where")):
        return False
    # A Where that puts a moderate number in the place of a score would weigh it against the shifted others.
    fills = [constant_of(value) for step in attention.steps if is_op(step, "Where") for value in step.inputs[1:]]
    if sum(fill is not None and bool((fill <= -1e4).all()) for fill in fills) * 2 != len(fills):
        return False
    return max(found[1].sizes[1:]) <= MAX_CHANNEL_GROUPS * target.channel_parallel


def _factor(node: ir.Node | None) -> float | None:
    """Returns the positive number by which a node multiplies."""
    step = channel_affine(node, 1) if is_op(node, "Mul", "Div") else None
    return float(step[0][0]) if step and step[0][0] > 0 else None


class DpuAttention:
    """This is one attention that `fits_the_dpu`. `survey` and `measure` see the data before `rewrite`."""

    def __init__(self, attention: Attention) -> None:
        found = operands_of(attention)
        assert found is not None
        self.attention, self._operands, self._order = attention, found[:3], found[3]
        # The scores' leading factors go into their scale. Later steps, such as a mask, stay as they are.
        self._folded = list(itertools.takewhile(_factor, attention.steps))
        self._is_masked = any(not is_op(step, "Reshape") for step in attention.steps[len(self._folded) :])
        self._factor = math.prod(filter(None, map(_factor, attention.steps)))
        self._peaks = [np.zeros(each.sizes[::2], np.float32) for each in self._operands]
        self._score_peaks = np.zeros(len(self._peaks[0]), np.float32)
        self._result_peaks = np.zeros_like(self._peaks[2])
        self._centres, self._surveyed = [np.zeros_like(peaks) for peaks in self._peaks], 0

    @property
    def watched(self) -> list[ir.Value]:
        return [each.value for each in self._operands]

    def survey(self, seen: Seen) -> None:
        self._surveyed += 1
        for each, centre in zip(self._operands[1:], self._centres[1:], strict=True):
            centre += (each.read(seen).mean(1) - centre) / self._surveyed

    def measure(self, seen: Seen) -> None:
        pairs = zip(self._operands, self._centres, strict=True)
        queries, keys, written = (each.read(seen) - centre[:, None] for each, centre in pairs)
        values = written - written.mean(1, keepdims=True)
        for peaks, array in zip((*self._peaks, self._peaks[2]), (queries, keys, values, written), strict=True):
            np.maximum(peaks, np.abs(array).max(1), out=peaks)
        scores = queries * np.float32(self._factor) @ keys.mT
        best = scores.max(2, keepdims=True)
        # The range must hold each row's best score, and those just below. Under a mask, any score may be the best.
        needed = np.abs(scores) if self._is_masked else np.maximum(best, _LEAST_SCORE_RANGE / 2 - best)
        np.maximum(self._score_peaks, needed.max((1, 2)), out=self._score_peaks)
        some = np.s_[:, :: -(-queries.shape[1] // _WEIGHED_QUERIES)]
        weighed = np.exp(scores[some] - best[some]) @ values
        np.maximum(self._result_peaks, np.abs(weighed).max(1), out=self._result_peaks)

    def rewrite(self, editor: Editor) -> None:
        queries, keys = (_HEADROOM * _floored(peaks) for peaks in self._peaks[:2])
        values = _VALUE_HEADROOM * _floored(self._peaks[2])
        attention, heads = self.attention, len(queries)
        editor.before(attention.scoring, (attention.scoring, *self._folded))
        scores = scaled = self._scores(editor, queries, keys)
        old = (attention.scoring, *self._folded)[-1].outputs[0]
        editor.replace(old, editor.shaped(scores, known_shape(old)))

        editor.before(attention.softmax, (attention.softmax, *attention.after))
        scores = editor.shaped(operand(attention.softmax), known_shape(scores)) if self._is_masked else scaled
        top = editor.op("ReduceMax", scores, axes=[-1])
        if self._is_masked:  # A row that is minus infinity throughout gets no weight, rather than NaN.
            top = editor.op("Max", top, np.finfo(np.float32).min)
        lowered = editor.op("Sub", scores, shift := editor.op("Sub", top, math.log(LARGEST)))
        weights = giving(editor.op("Exp", lowered))
        total = editor.op("ReduceSum", weights, [-1])
        for value in () if self._is_masked else (scaled, top, shift, lowered, weights, total):
            set_fallback(maker(value), Fallback.SOFTMAX_TABLE)

        editor.before(attention.weighing)
        rows = self._entering(editor, 2, LARGEST / values)
        # With a whole number taken off, the values need no second rounding.
        centred = giving(editor.op("Sub", rows, mean := editor.op("Round", editor.op("ReduceMean", rows, axes=[0]))))
        mean = editor.op("Add", mean, (self._centres[2] * LARGEST / values).ravel())
        columns = editor.shaped(editor.transpose(centred, (1, 0)), (1, heads, values.shape[1], -1))
        sums = self._weighed(editor, weights, columns, float((self._result_peaks / values).max()))
        divisor = editor.op("Max", total, _TINY) if self._is_masked else total
        result = editor.op("Div", sums, divisor)
        if self._is_masked:
            mean = editor.op("Mul", editor.reshape(mean, (1, heads, 1, -1)), editor.op("Div", total, divisor))
            result = editor.op("Add", result, mean)
        # The next layer reads the heads side by side, and in those longer rows the CPU scales channels twice as fast.
        rows = editor.reshape(editor.transpose(result, (0, 2, 1, 3)), (-1, values.size))
        rows = editor.op("Mul", rows if self._is_masked else editor.op("Add", rows, mean), values.ravel() / LARGEST)
        result = editor.transpose(editor.reshape(rows, (1, -1, *values.shape)), (0, 2, 1, 3))
        shape = known_shape(old := attention.weighing.outputs[0])
        by_head = [shape[self._order.index(axis)] for axis in range(rank(old))]
        editor.replace(old, editor.transpose(editor.shaped(result, by_head), self._order))

    def _scores(self, editor: Editor, queries: np.ndarray, keys: np.ndarray) -> ir.Value:
        """Takes the ranges of each head's channels, and returns the scores as (1, head, query, key)."""
        # A channel's two gains must have one product throughout a head, and are otherwise free.
        products = queries * keys
        filled = np.sqrt(products / products.max(1, keepdims=True)) * LARGEST
        score_of_one = products.max(1) / LARGEST**2 * self._factor
        wanted = np.maximum(self._score_peaks * _HEADROOM, _LEAST_SCORE_RANGE) / LARGEST / score_of_one
        # All heads share one shift. Those whose scores would then saturate get smaller operands.
        cut = int(np.clip(np.round(np.log2(wanted).mean()), 0, MAX_CUT))
        shrinking = np.maximum(wanted / 2**cut, 1)
        filled /= np.sqrt(shrinking)[:, None]
        sides: list[ir.Value] = []
        for index, ranges in enumerate((queries, keys)):
            rows = self._entering(editor, index, filled / ranges)
            heads, tokens, channels = self._operands[index].sizes
            sides.append(editor.transpose(editor.reshape(rows, (1, tokens, heads, channels)), (0, 2, 1, 3)))
        sums = editor.add(dpu_node(ops.BatchMatMul(), sides)).outputs[0]
        later = self._factor / math.prod(filter(None, map(_factor, self._folded)))
        return taking(editor.op("Mul", sums, (score_of_one * shrinking / later)[:, None, None]), -cut)

    def _entering(self, editor: Editor, index: int, gains: np.ndarray) -> ir.Value:
        """Returns an operand, less its centre and scaled for the DPU, as (token, head and channel).

        That is how its projection wrote it, so the projection can absorb the gains, and only int8 is transposed.
        """
        each, centre = self._operands[index], self._centres[index]
        x, factor, (heads, tokens, channels) = each.value, 1.0, each.sizes
        while (step := _factor(x.producer())) is not None:
            x, factor = computed_operands(maker(x))[0], factor * step
        *batch, token, channel = each.order
        view = view_of(x := editor.transpose(x, (token, *batch, channel)))
        if view.layout.is_plain and known_shape(view.source)[-1:] == (heads * channels,):
            x = view.source
        else:
            x = editor.reshape(x, (tokens, heads * channels))
        x = editor.released("Mul", x, (gains * factor).ravel())
        x = x if index == 0 else editor.released("Add", x, (-centre * gains).ravel())
        return editor.shaped(giving(x), (tokens, heads * channels))

    def _weighed(self, editor: Editor, weights: ir.Value, columns: ir.Value, peak: float) -> ir.Value:
        """Returns the product, joined from its ranges. `peak` is in results of one key at full weight and value."""
        expected = math.log2(max(known_shape(weights)[3] / 16, 2))
        measured = math.ceil(math.log2(max(_VALUE_HEADROOM * peak, 2))) if peak else round(expected)
        count = 1 + max(1, math.ceil(round(expected) / _BITS_BETWEEN_CUTS))
        cuts = np.linspace(_FINEST_CUT, min(_FINEST_CUT + measured, MAX_CUT), count).round().astype(int).tolist()
        total, bounds = None, np.zeros(2, np.float32)
        for index, cut in enumerate(cuts):
            sums = editor.add(dpu_node(ops.BatchMatMul(), [weights, columns])).outputs[0]
            # These bounds are where int8 saturates anyway, so a deployment can leave the first Clip out.
            part, inner, bounds = sums, bounds, np.array([-LARGEST - 1, LARGEST], np.float32) * 2.0**cut
            if index < count - 1:
                part = taking(editor.op("Clip", sums, *bounds), -cut)
            if total is not None:  # What lies within the finer range is counted already.
                part = editor.op("Sub", part, taking(editor.op("Clip", sums, *inner), -cut))
            total = part if total is None else editor.op("Add", total, part)
        assert total is not None
        return total


def _floored(peaks: np.ndarray) -> np.ndarray:
    """A channel that calibration found quiet may wake on other data. With no data, all are taken to reach 4."""
    return np.maximum(peaks, (np.median(peaks) or peaks.max() or 8) / 2)
