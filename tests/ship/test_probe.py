"""The probe on AMD's runtime, over a simulated DPU with planted faults and planted timing."""

import dataclasses
import json
import random
import shutil

import pytest

import vaikit
from tests.ship import models
from tests.ship.vart_board import HAS_VART, Board, DpuTimeout
from vaikit import isa, xmodel
from vaikit.arch import CostModel, DpuCosts, HostCosts, Target, UnprovenForm, resolve_target
from vaikit.errors import DeploymentError, TargetError, VaikitError
from vaikit.probe.folder import write_probe
from vaikit.probe.on_board.fitting import fit_costs
from vaikit.probe.timing import timing_programs
from vaikit.sim import forms_used

PLANTED = CostModel(
    DpuCosts(compute_startup=57, write_cycles=2, transfer_startup=90, ddr_gap=5, ddr_bytes_per_cycle=11),
    HostCosts(call_ms=0.4, call_ms_per_mb=1.5),
)
MEGAHERTZ = 250
WRONG, HANGING = UnprovenForm.WIDE_SAVE_PITCH, UnprovenForm.WIDE_CONV_PITCH

# The board's clock moves only as the simulated DPU says, so no result depends on this machine's load.
CLOCK = """import itertools, pathlib, time
ticks = itertools.count()
time.perf_counter = lambda: float(pathlib.Path({path!r}).read_text()) + next(ticks) * 1e-7
"""


class FaultyBoard(Board):
    """One form is wrong on one core, every third time. Another leaves the DPU stuck until the board is rebooted."""

    def __init__(self, home):
        super().__init__(home)
        self.is_stuck, self.seconds, self.tried = False, 0.0, []
        self._timed, self._jitter, self._known = dataclasses.replace(self.target, costs=PLANTED), random.Random(0), {}
        (self.modules / "sitecustomize.py").write_text(CLOCK.format(path=str(home / "clock")))
        (home / "clock").write_text("0")
        self.has_xdputil()

    def execute(self, program, regions):
        if program.code not in self._known:
            listing = isa.decode_listing(program.code)
            self._known[program.code] = forms_used(listing, self.target), isa.estimate(listing, self._timed).cycles
        forms, cycles = self._known[program.code]
        self.tried += forms
        self.is_stuck |= HANGING in forms
        if self.is_stuck:
            raise DpuTimeout
        if cycles < 100_000:  # Nothing reads what the long programs compute.
            super().execute(program, regions)
        if WRONG in forms and self.calls[-1] == 1 and self.tried.count(WRONG) > 4:
            regions[3][5] ^= 1
        call_ms = PLANTED.host.call_milliseconds(regions[2].size + regions[3].size)
        self.seconds += (cycles / MEGAHERTZ / 1e6 + call_ms / 1e3) * self._jitter.uniform(1, 1.005)
        (self.home / "clock").write_text(repr(self.seconds))


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe") / "probe"
    write_probe(resolve_target("ZCU104"), folder)
    return folder


@pytest.fixture(scope="module")
def probed(probe, tmp_path_factory):
    """This is the board.json of a probe that a hang interrupted."""
    if not HAS_VART:
        pytest.skip("Debian's VART is not installed")
    board = FaultyBoard(tmp_path_factory.mktemp("board"))
    path = board.install(probe) / "board.json"
    assert "Reboot" in board.run("deployed/run.py", "--repeats", 2, status=1)
    assert list(json.loads(path.read_text())["forms"])[-1] == HANGING.value
    board.is_stuck, board.tried = False, []
    assert "vaikit compile MODEL --arch board.json" in board.run("deployed/run.py", "--repeats", 2)
    assert not {WRONG, HANGING} & set(board.tried)
    return path


def test_the_probe_finds_the_planted_forms(probed):
    verdicts = json.loads(probed.read_text())["forms"]
    assert list(verdicts) == [form.value for form in UnprovenForm]
    assert {form: each for form, each in verdicts.items() if each != "passed"} == {
        WRONG.value: "wrong",
        HANGING.value: "crashed",
    }
    target = resolve_target(probed)
    assert (target.failed, target.unlocked) == ({WRONG, HANGING}, set(UnprovenForm) - {WRONG, HANGING})


def test_the_probe_recovers_the_planted_timing(probed):
    target = resolve_target(probed.parent)
    assert (target.fingerprint_hex, target.cores) == ("0x101000056010407", 2)
    assert target.clock_mhz == pytest.approx(MEGAHERTZ, rel=0.01)
    assert dataclasses.asdict(target.costs.dpu) == pytest.approx(dataclasses.asdict(PLANTED.dpu), rel=0.02)
    assert (target.costs.host.call_ms, target.costs.host.call_ms_per_mb) == pytest.approx((0.4, 1.5), rel=0.02)
    assert set(json.loads(probed.read_text())["host_costs"]) == set(dataclasses.asdict(HostCosts()))


def test_board_json_changes_the_estimate_and_the_code_still_passes(probed, files, tmp_path):
    arguments = {"calib": files / "images.npy", "placement": "dpu"}
    slow, stock = (
        vaikit.compile(files / "net.onnx", arch, output=tmp_path / name, **arguments)
        for name, arch in (("slow", probed), ("stock", "ZCU104"))
    )
    assert slow.report["estimated_dpu_cycles"] > 1.3 * stock.report["estimated_dpu_cycles"]
    assert (slow.run(models.images(2))["classes"] == stock.run(models.images(2))["classes"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["reboot", "stall"])
def test_a_trial_that_never_ends_counts_as_hung(board, probe, failure):
    folder = board.install(probe)
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"forms": {"token_masks": "", "far_ddr_stride": ""}}))
    results = {"dpu_times": "crashed"}
    (folder / "progress.json").write_text(
        json.dumps({"programs": manifest["files"]["probe.xmodel"], "results": results})
    )
    # The process of one trial stands for the whole board: it takes the driver down with it, or just stops.
    action = "os.kill(os.getppid(), 9); os._exit(0)" if failure == "reboot" else "os.kill(os.getpid(), signal.SIGSTOP)"
    (board.modules / "sitecustomize.py").write_text(
        f"import os, signal, sys\nsys.modules['onnxruntime'] = None\nif 'token_masks' in sys.argv: {action}"
    )
    if failure == "reboot":
        board.run("deployed/run.py", "--repeats", 1, status=-9)
    assert "onnxruntime is missing" in board.run("deployed/run.py", "--repeats", 1, "--timeout", 8)
    assert json.loads((folder / "board.json").read_text())["forms"] == {
        "token_masks": "hung",
        "far_ddr_stride": "passed",
    }


def test_the_wrong_board_or_a_damaged_copy_is_named_and_no_form_is_blamed(board, probe):
    folder = board.install(probe)
    board.target = resolve_target("Ultra96")
    board.has_xdputil()
    assert "vaikit probe --arch 0x101000016010404" in board.run("deployed/run.py", status=1)
    (folder / "trials.npz").write_bytes(b"")
    assert "trials.npz is missing or damaged" in board.run("deployed/run.py", status=1)
    assert not board.calls and not (folder / "board.json").exists()


@pytest.mark.parametrize("arch", ["ZUBoard", "0x101000002010208"])
@pytest.mark.parametrize("costs", [DpuCosts(ddr_bytes_per_cycle=5), DpuCosts(5, 0, 200, 0, 3)])
def test_the_timing_programs_give_the_constants_of_other_dpus(arch, costs):
    target = dataclasses.replace(resolve_target(arch), costs=CostModel(costs))
    programs = timing_programs(target)
    seconds = {x.graph.name: isa.estimate(isa.decode_listing(x.code.code), target).cycles / 2e8 for x in programs}
    timings = {x.graph.name: {"terms": x.terms, "inputs": {"x": x.graph.inputs[0].shape}} for x in programs}
    found = fit_costs({"timings": timings, "target": {"lanes": target.channel_parallel}}, seconds, 300)
    assert (found["clock_mhz"], DpuCosts(**found["dpu_costs"])) == (200, costs)


def test_code_with_a_form_that_failed_is_refused_with_a_remedy_that_works(tmp_path):
    text = "net (float[1,16,64,64] x) => (float[1,16,8,8] y) { [wide] a = Conv<strides=[8,8]>(x, w) y = Conv(a, v) }"
    weights = {"w": models.weights(16, 16, 8, 8, seed=1), "v": models.weights(16, 16, 1, 1, seed=2)}
    model, noise = models.write(tmp_path / "net.onnx", text, **weights), models.weights(32, 16, 64, 64, seed=3)
    target = dataclasses.replace(resolve_target("ZCU104"), failed=frozenset([UnprovenForm.WIDE_CONV_STRIDE]))
    arguments = {"calib": noise, "placement": "dpu", "output": tmp_path / "out"}
    with pytest.raises(VaikitError, match=r"failed the probe.*--cpu"):
        vaikit.compile(model, target, **arguments)
    assert not (tmp_path / "out").exists()
    assert vaikit.compile(model, target, cpu=["wide"], **arguments).report["dpu_subgraphs"] == 1


@pytest.mark.parametrize(
    "change",
    [
        {"format": 2},
        {"cores": 0},
        {"forms": {"token_masks": True}},
        {"forms": {"levitation": "passed"}},
        {"dpu_costs": {"ddr_bytes_per_cycle": 0}},
        {"dpu_costs": {"compute_start": 3}},
        {"host_costs": {"call_ms": float("nan")}},
        {"host_costs": {"call_ms": "fast"}},
    ],
)
def test_a_bad_board_json_is_named(tmp_path, change):
    path, document = (
        tmp_path / "board.json",
        {"producer": "vaikit probe", "format": 1, "fingerprint": "0x101000056010407"},
    )
    path.write_text(json.dumps(document))
    assert resolve_target(path) == Target.from_fingerprint(0x101000056010407)
    path.write_text(json.dumps(document | change))
    with pytest.raises(TargetError, match=r"board\.json.*probe again"):
        resolve_target(path)


def test_an_edited_board_json_keeps_its_findings(tmp_path):
    document = {"format": 1, "fingerprint": "0x101000056010407", "cores": "2", "forms": {"token_masks": "hung"}}
    (tmp_path / "board.json").write_text(json.dumps(document | {"dpu_costs": {"compute_startup": 57.0}}))
    target = resolve_target(tmp_path / "board.json")
    assert (target.cores, target.failed, target.costs.dpu.compute_startup) == (2, {UnprovenForm.TOKEN_MASKS}, 57)


@pytest.mark.slow
def test_the_command_replaces_a_probe_but_no_deployment(cli, probe, copy, tmp_path):
    again = shutil.copytree(probe, tmp_path / "again")
    (again / "board.json").write_text("mine")
    cli("probe", "--arch", "Ultra96", "-o", again)
    assert xmodel.dpu_subgraphs(xmodel.read_xmodel(again / "probe.xmodel"))[0].target.size == "B1600"
    assert (again / "board.json").read_text() == "mine"
    with pytest.raises(DeploymentError, match="left alone"):
        write_probe(resolve_target("ZCU104"), copy)
