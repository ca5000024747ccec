"""Each unproven form has a trial, which the verifier refuses unless the form is unlocked or of low risk."""

from dataclasses import replace

import pytest

from tests.codegen.graphs import B4096, TARGETS, GraphBuilder
from tests.codegen.running import assert_exact, compiled
from vaikit.arch import UnprovenForm
from vaikit.codegen import generate
from vaikit.codegen.trials import form_trial
from vaikit.deployment.checks import static_checks
from vaikit.errors import MachineCodeError
from vaikit.ir import ops
from vaikit.isa import decode, decode_listing, estimate
from vaikit.sim import check_program, forms_used, risky_forms


def unlocking(*forms, target=B4096):
    return replace(target, unlocked=frozenset(forms))


@pytest.mark.parametrize("form", [None, *UnprovenForm], ids=str)
def test_a_trial_has_its_form_and_no_other_that_is_risky(form):
    for target in (*TARGETS[::3], *TARGETS[-3:-1]):
        if not (trial := form_trial(form, target)):
            assert form.risk == "low" and target.alu_parallel == 1
            continue
        program = assert_exact(trial[0], unlocking(form, target=target), trial[1])
        used = forms_used(decode_listing(program.code), target)
        assert form in used if form else not used
        assert bool(check_program(program)) == bool(form and form.risk != "low")


def test_a_stored_program_with_a_risky_form_passes_with_a_warning():
    graph, code = form_trial(UnprovenForm.WIDE_ALU_PITCH, B4096)
    file = compiled(graph, B4096, code)[0]
    assert static_checks(file, (), 300)[0].passed is False
    races, forms, loadable = static_checks(file, set(UnprovenForm), 300)
    assert (races.passed, forms.passed, loadable.passed) == (True, None, True)
    assert UnprovenForm.WIDE_ALU_PITCH.description in forms.detail and "vaikit compile" in forms.detail


def test_a_spacer_parts_an_elew_from_the_alu_that_reads_its_result():
    graph, unspaced = form_trial(UnprovenForm.MISC_HAZARD, B4096)
    spaced = assert_exact(graph, B4096)
    assert len(decode(spaced.code)) > len(decode(unspaced.code))


def test_a_spacer_parts_two_loads_to_the_same_lines():
    build = GraphBuilder()
    image = build.input(1, 8, 4096)
    for _ in range(3):
        build.conv(image, 1, (1, 8), ops.Conv())  # Each fills the one weight bank that it uses.
    unspaced = assert_exact(build.graph(), unlocking(UnprovenForm.REPEATED_LOAD))
    assert list(risky_forms(unspaced)) == [UnprovenForm.REPEATED_LOAD]
    assert_exact(build.graph(), B4096)


def test_unlocked_pitches_share_deep_depthwise_layers_between_the_engines():
    build = GraphBuilder()
    build.conv(build.input(48, 16, 96), None, (5, 5))
    default, unlocked = (
        estimate(decode_listing(assert_exact(build.graph(), target).code), B4096).cycles
        for target in (B4096, unlocking(UnprovenForm.WIDE_CONV_PITCH))
    )
    assert unlocked < 0.5 * default


def attention(heads, queries, keys, depth):
    build = GraphBuilder()
    scores = build.apply(
        ops.BatchMatMul(), build.input(heads, queries, depth), build.input(heads, keys, depth), position=-1
    )
    values = build.apply(ops.SwapRowsAndColumns(), build.apply(ops.Identity("relu"), build.input(depth, heads, keys)))
    build.apply(ops.BatchMatMul(), scores, values, position=-6)
    return build.graph(scores)


@pytest.mark.parametrize("target", [TARGETS[1], B4096], ids=lambda target: target.size)
@pytest.mark.parametrize("shape", [(3, 70, 45, 24), (1, 1, 1, 1), (2, 1, 4200, 3), (2, 257, 257, 64)], ids=str)
def test_computed_weights_come_from_an_input_or_the_workspace(shape, target):
    if shape[2] > 256 * target.channel_parallel:
        shape = (*shape[:2], 256 * target.channel_parallel, shape[3])
    assert_exact(attention(*shape), unlocking(UnprovenForm.COMPUTED_CONV_WEIGHTS, target=target))


def test_computed_weights_must_be_asked_for():
    with pytest.raises(MachineCodeError, match="--attention dpu"):
        generate(attention(1, 4, 4, 4), B4096)
