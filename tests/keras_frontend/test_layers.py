"""Every built-in layer and operation against Keras itself."""

import pytest

from tests.keras_frontend.building import assert_matches, build, samples, save
from tests.keras_frontend.layer_cases import LAYERS, SEQUENCES
from tests.keras_frontend.operation_cases import OPERATIONS
from vaikit.frontends.keras import traced_fallback


def combinations(cases):
    """By default each case runs once, and generations and formats take turns. Keras 2 builds RNNs slowly."""
    for index, (name, case) in enumerate(cases.items()):
        usual = (case.generations[-1 if name in SEQUENCES or index % 2 else 0], case.formats[index % len(case.formats)])
        for generation in case.generations:
            for form in case.formats:
                marks = () if (generation, form) == usual else pytest.mark.slow
                yield pytest.param(case, generation, form, id=f"{name}-keras{generation}-{form}", marks=marks)


@pytest.mark.parametrize(("case", "generation", "form"), list(combinations(LAYERS | OPERATIONS)))
def test_is_read_directly_and_matches_keras(case, generation, form, tmp_path, monkeypatch):
    monkeypatch.setattr(
        traced_fallback, "trace_layer", lambda call, reason="": pytest.fail(f"{call.layer.kind}: {reason}")
    )
    model = build(case, generation)
    assert_matches(model, save(model, form, tmp_path), samples(case.shapes))
