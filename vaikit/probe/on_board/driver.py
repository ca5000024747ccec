"""The driver runs each of the probe's tasks in a process of its own, since VART aborts a process whose DPU hangs."""

from __future__ import annotations

import argparse
import importlib.util
import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from vaikit.errors import DeploymentError, VaikitError
from vaikit.probe.on_board import BASELINE, XMODEL, measuring
from vaikit.probe.on_board.fitting import fit_costs
from vaikit.probe.on_board.journal import Journal, write_json
from vaikit.runtime import MANIFEST, Json, Vart
from vaikit.runtime.integrity import file_digest
from vaikit.runtime.system import fingerprints_in, import_vart, query_board

_LOG, _RESULT = "probe.log", ".result.json"
_DPU_TIMES, _CPU_RATES = "dpu_times", "cpu_rates"


class Probe:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder, self.options = folder, options
        try:
            self.manifest = json.loads((folder / MANIFEST).read_bytes())
        except (OSError, ValueError) as error:
            raise DeploymentError(f"Cannot read {folder / MANIFEST} ({error}). Copy the whole folder again.") from error
        self.target = dict(self.manifest["target"])
        self.journal = Journal(folder / "progress.json", self.manifest["files"][XMODEL])

    def run(self) -> None:
        """Does every task that has no result yet, safest first, and writes board.json after each."""
        self._check_board()
        if self.options.again:
            self.journal.results.clear()
        self._require_working_dpu(
            "The DPU fails a program that has only forms that AMD's compiler uses. If an earlier trial hung it, reboot "
            f"and load its design again. Otherwise see {_LOG}, check that AMD's own examples run, and report it."
        )
        tasks = {_CPU_RATES: "timing the CPU", _DPU_TIMES: "timing the DPU", **self.manifest["forms"]}
        for task, description in tasks.items():
            print(f"{description:<72}", end=" ", flush=True)
            # The CPU is timed anew each time, as onnxruntime may have been installed since.
            is_new = task not in self.journal.results or task == _CPU_RATES
            if is_new:
                self._attempt(task)
            result = self.journal.results[task]
            print(result if isinstance(result, str) else "done", flush=True)
            write_json(self.folder / "board.json", self._findings())
            if is_new and isinstance(result, str) and result != "passed":
                # A stuck DPU would fail every later trial, and those forms would be blamed for it.
                self._require_working_dpu(
                    "That left the DPU stuck. Reboot, load the DPU's design again, and run this again: it goes on with "
                    "the next trial. board.json holds what has been found so far."
                )
        if not importlib.util.find_spec("onnxruntime"):
            print("onnxruntime is missing, so its operators were not timed. Install it, and run this again.")
        if "dpu_costs" not in self._findings():
            print("The DPU's times make no sense, so they were left out. Stop other programs, and use --again.")
        print(f"Wrote {self.folder / 'board.json'}. On the host: vaikit compile MODEL --arch board.json")

    def perform(self, task: str) -> Any:
        """Does one task, in this process."""
        repeats = self.options.repeats
        if task == _CPU_RATES:
            rates = measuring.time_conversions(repeats)
            if importlib.util.find_spec("onnxruntime"):
                rates.update(measuring.time_operators(self.folder, self.manifest["cpu"], repeats))
            return rates
        dpu = Vart(self.folder / XMODEL, self.target["cores"])
        if task == _DPU_TIMES:
            return measuring.time_dpu(dpu, self.manifest["timings"], repeats)
        return measuring.try_form(self.folder, dpu, task, repeats)

    def _check_board(self) -> None:
        """A damaged file or the wrong DPU would make sound forms look faulty."""
        for name, digest in self.manifest["files"].items():
            path = self.folder / name
            if path.suffix != ".py" and not (path.is_file() and file_digest(path) == digest):
                raise DeploymentError(f"{path} is missing or damaged. Copy the whole folder again.")
        import_vart()
        query = query_board()
        for fingerprint in (cores := fingerprints_in(query)):
            if fingerprint != int(self.target["fingerprint"], 16):
                raise DeploymentError(
                    f"This probe is for fingerprint {self.target['fingerprint']}, but the board's DPU is "
                    f"{fingerprint:#x}. On the host:\n  vaikit probe --arch {fingerprint:#x} -o probe"
                )
        self.target["cores"] = len(cores) or self.target["cores"]
        if clock := re.search(r'"DPU Frequency \(MHz\)"\s*:\s*"?([1-9]\d*)', query):
            self.target["clock_mhz"] = int(clock[1])

    def _require_working_dpu(self, complaint: str) -> None:
        if self._in_child(BASELINE) != "passed":
            raise DeploymentError(complaint)

    def _attempt(self, task: str) -> None:
        # This verdict stands if the board goes down before the task ends.
        self.journal.record(task, "hung")
        try:
            self.journal.record(task, self._in_child(task))
        except KeyboardInterrupt:
            self.journal.record(task, None)
            raise

    def _in_child(self, task: str) -> Any:
        result = self.folder / _RESULT
        result.unlink(missing_ok=True)
        command = [sys.executable, str(self.folder / "run.py"), "--task", task, "--repeats", str(self.options.repeats)]
        with open(self.folder / _LOG, "a") as log:
            print(f"== {task}", file=log, flush=True)
            child = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            child.wait(None if task == _CPU_RATES else self.options.timeout)
        except subprocess.TimeoutExpired:
            return "hung"
        finally:
            child.kill()  # It is not waited for, since a process that is stuck in the driver never ends.
        if child.returncode or not result.exists():
            return "crashed"
        return json.loads(result.read_bytes())

    def _findings(self) -> Json:
        results = self.journal.results
        measured = {task: result for task, result in results.items() if isinstance(result, dict)}
        times, rates = measured.get(_DPU_TIMES, {}), measured.get(_CPU_RATES, {})
        fitted = fit_costs(self.manifest, times, self.target["clock_mhz"]) if times else {}
        host = {**fitted.get("host_costs", {}), **rates}
        return {
            "producer": "vaikit probe",
            "format": 1,
            **{key: self.target[key] for key in ("fingerprint", "board", "cores", "clock_mhz")},
            "forms": {form: results[form] for form in self.manifest["forms"] if form in results},
            **fitted,
            "host_costs": {rate: float(f"{value:.3g}") for rate, value in host.items()},
            "measured_seconds": times,
        }


def main(folder: Path, usage: str | None) -> int:
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--again", action="store_true", help="forget what earlier runs found")
    parser.add_argument("--repeats", type=int, default=20, help="how often each program is run (default 20)")
    parser.add_argument("--timeout", type=float, default=90, help="seconds until a trial counts as hung (default 90)")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.repeats < 1 or not options.timeout > 0:
        parser.error("--repeats and --timeout must be above 0")
    # A dropped connection or a `kill` is no fault of the form that is being tried.
    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        probe = Probe(folder, options)
        if options.task:
            write_json(folder / _RESULT, probe.perform(options.task))
        else:
            probe.run()
    except (VaikitError, OSError) as error:
        print(f"\nError: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
