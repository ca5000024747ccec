"""This module writes the probe's folder: its programs, their right outputs, and the code that runs them."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from vaikit import runtime, xmodel
from vaikit.arch import Target, UnprovenForm
from vaikit.codegen.trials import form_trial
from vaikit.cost.probes import host_probes
from vaikit.deployment import checks
from vaikit.deployment.contents import copy_sources
from vaikit.deployment.folder import staged_folder
from vaikit.deployment.manifest import digests_of, listed_files
from vaikit.errors import DeploymentError, MachineCodeError
from vaikit.probe.on_board import BASELINE, TRIAL_DATA, XMODEL
from vaikit.probe.timing import timing_programs
from vaikit.runtime import Arrays, Json
from vaikit.sim import Simulator
from vaikit.xmodel.assemble import assemble

# Inputs take turns, so that what an earlier call left in the banks or in DDR is never the right answer.
_INPUTS_A_TRIAL = 4


def write_probe(target: Target, output: Path) -> None:
    if XMODEL not in (listed_files(output) or [XMODEL]):
        raise DeploymentError(f"{output} holds a deployment, which is left alone. Name another folder with -o.")
    # What an earlier probe found must not shape this one.
    target = dataclasses.replace(target, unlocked=frozenset(), failed=frozenset())
    trials = {form: trial for form in (None, *UnprovenForm) if (trial := form_trial(form, target))}
    named = [(dataclasses.replace(graph, name=_name(form)), code) for form, (graph, code) in trials.items()]
    timings = timing_programs(target)
    graph, _ = assemble("probe", [*named, *((each.graph, each.code) for each in timings)], target)
    results = checks.static_checks(graph, frozenset(UnprovenForm), target.clock_mhz)
    if failed := [check for check in results if check.passed is False]:
        raise MachineCodeError(f"The probe fails vaikit's own checks. Please report this: {failed[0].detail}")
    programs = {program.name: program for program in xmodel.dpu_subgraphs(graph)}
    with staged_folder(output) as folder:
        (folder / XMODEL).write_bytes(xmodel.sealed(xmodel.write_xmodel(graph)))
        data = {key: array for form in trials for key, array in _trial_data(programs[_name(form)]).items()}
        runtime.write_arrays(folder / TRIAL_DATA, data)
        _write_code(folder)
        manifest = {
            "format": "probe",
            "producer": "vaikit",
            "target": {
                "fingerprint": target.fingerprint_hex,
                "board": target.board,
                "cores": target.cores,
                "clock_mhz": target.clock_mhz,
                "lanes": target.channel_parallel,
            },
            "forms": {form.value: form.description for form in trials if form},
            "timings": {
                each.graph.name: {"terms": each.terms, "inputs": _shapes(programs[each.graph.name].inputs)}
                for each in timings
            },
            "cpu": write_cpu_models(folder),
        }
        (folder / runtime.MANIFEST).write_text(json.dumps(manifest | {"files": digests_of(folder)}, indent=1) + "\n")


def _name(form: UnprovenForm | None) -> str:
    return form.value if form else BASELINE


def _shapes(tensors: tuple[xmodel.DdrTensor, ...]) -> Json:
    return {tensor.name: tensor.shape for tensor in tensors}


def _trial_data(program: xmodel.DpuProgram) -> Arrays:
    """Returns several calls' inputs and the simulator's outputs, under `trial/in/tensor` and `trial/out/tensor`."""
    inputs = [checks.noise_inputs(program, seed) for seed in range(_INPUTS_A_TRIAL)]
    return {
        f"{program.name}/{side}/{name}": np.concatenate([call[name] for call in calls])
        for side, calls in (("in", inputs), ("out", list(map(Simulator(program).run, inputs))))
        for name in calls[0]
    }


def write_cpu_models(folder: Path) -> Json:
    (folder / "cpu").mkdir()
    entries = {}
    for probe in host_probes():
        entries[probe.rate] = {"file": f"cpu/{probe.rate}.onnx", "inputs": probe.inputs, "units": probe.units}
        (folder / f"cpu/{probe.rate}.onnx").write_bytes(probe.model)
    return entries


def _write_code(folder: Path) -> None:
    """The folder holds the few parts of vaikit that run on a board, under their own names."""
    package, copy = Path(__file__).parents[1], folder / "lib/vaikit"
    for part in ("runtime", "probe/on_board"):
        copy_sources(package / part, copy / part)
    for name in ("errors.py", "probe/__init__.py"):
        (copy / name).write_bytes((package / name).read_bytes())
    (copy / "__init__.py").touch()
    (folder / "run.py").touch(0o777)
    (folder / "run.py").write_bytes((package / "probe/templates/run.py").read_bytes())
