"""Makes up probes, which are inputs that a model accepts."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vaikit.frontends.tensorflow.inputs import TfInput
from vaikit.frontends.tensorflow.reference import WAV_STEPS, Arrays, NoAnswerError, TensorFlowReference, TimeLimitError

# For sizes that stay unknown: enough for a sequence, for most images, and for most sound.
_SIZES = (20, 64, 224, 2048, 16000)
_OPEN_BATCH = 3
_LARGEST_INPUT = 2**23
_SEARCH_SECONDS = 30
_WHOLE_NUMBERS = ("small", "lengths", "ones", "zeros")


@dataclass(frozen=True)
class ProbeRecipe:
    size: int
    batch: int
    """An unknown size becomes `batch` on axis 0, and `size` elsewhere."""
    whole_numbers: str
    """This says what integer scalars and vectors hold. Larger integer inputs hold small indices."""
    is_positive: bool

    def draw(self, inputs: Sequence[TfInput], seed: int) -> Arrays:
        random, shapes = np.random.default_rng(seed), self.shapes(inputs)
        length = next((shape[1] for shape in shapes if len(shape) > 1), self.size)
        arrays = {}
        array: Any
        for each, shape in zip(inputs, shapes, strict=True):
            if each.sample_rate is not None:
                array = random.integers(-WAV_STEPS // 2, WAV_STEPS // 2, shape) / WAV_STEPS
            elif each.dtype.is_complex:
                array = random.standard_normal(shape) + 1j * random.standard_normal(shape)
            elif each.dtype.is_floating:
                array = (
                    random.uniform(0.1, 1, shape) if self.is_positive or not shape else random.standard_normal(shape)
                )
            elif each.dtype.is_bool:
                array = np.logical_and(random.random(shape) < 0.7, bool(shape))
            else:
                array = random.integers(*self._integer_range(each, length), shape)
            arrays[each.name] = np.asarray(array, each.dtype.as_numpy_dtype)
        return arrays

    def shapes(self, inputs: Sequence[TfInput]) -> list[list[int]]:
        return [
            [size or (self.size if axis else self.batch) for axis, size in enumerate(each.shape)] for each in inputs
        ]

    def _integer_range(self, port: TfInput, length: int) -> tuple[int, int]:
        if self.whole_numbers == "zeros":
            return 0, 1
        if len(port.shape) > 1:
            return 0, 2 if self.whole_numbers != "small" else 128 if port.dtype.size == 1 else 4
        return {"small": (2, 6), "lengths": (length, length + 1), "ones": (1, 2)}[self.whole_numbers]


@dataclass(frozen=True)
class ReferenceRun:
    recipe: ProbeRecipe
    feeds: Arrays
    outputs: Arrays


def _recipes(inputs: Sequence[TfInput]) -> Iterator[ProbeRecipe]:
    sizes = [(size, batch) for size in _SIZES for batch in (_OPEN_BATCH, size)]
    whole = _WHOLE_NUMBERS if any(each.dtype.is_integer for each in inputs) else _WHOLE_NUMBERS[:1]
    tried = []
    for is_positive, (size, batch), numbers in itertools.product((False, True), sizes, whole):
        recipe = ProbeRecipe(size, batch, numbers, is_positive)
        shapes = recipe.shapes(inputs)
        is_affordable = shapes == ProbeRecipe(*sizes[0], numbers, is_positive).shapes(inputs) or (
            max(map(math.prod, shapes)) <= _LARGEST_INPUT
        )
        if is_affordable and (shapes, numbers, is_positive) not in tried:
            tried.append((shapes, numbers, is_positive))
            yield recipe


def find_probe(reference: TensorFlowReference, inputs: Sequence[TfInput]) -> ReferenceRun:
    """Finds inputs that TensorFlow accepts: if possible, some that are long enough to give values, and finite ones."""

    def tried(recipe: ProbeRecipe) -> ReferenceRun:
        feeds = recipe.draw(inputs, 0)
        return ReferenceRun(recipe, feeds, reference.run(feeds))

    deadline, empty = time.monotonic() + _SEARCH_SECONDS, None
    refusals: list[NoAnswerError] = []
    for recipe in _recipes(inputs):
        try:
            probe = tried(recipe)
        except TimeLimitError as error:
            refusals.insert(0, NoAnswerError(str(error)))
            break
        except NoAnswerError as error:
            refusals.append(error)
        else:
            sizes = [array.size for array in probe.outputs.values()]
            if min(sizes) > 0 or max(sizes) > recipe.batch:
                if not all(np.isfinite(array).all() for array in probe.outputs.values()):
                    with contextlib.suppress(NoAnswerError):
                        return tried(dataclasses.replace(recipe, is_positive=True))
                return probe
            empty = empty or probe
        if time.monotonic() > deadline:
            break
    if empty is None:
        raise refusals[0]
    return empty
