"""This module is the command line of run.py."""

from __future__ import annotations

import argparse
import sys
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .errors import VaikitError
from .listing import run_files
from .messages import printable
from .runner import Runner, load


def _print_selftest(runner: Runner) -> bool:
    wrong = runner.selftest()
    for name, count in wrong.items():
        print(f"{name}: {f'{count} bytes differ from the stored outputs' if count else 'every byte is right'}")
    failed = any(wrong.values())
    print("Self-test FAILED. Copy the folder again; if it still fails, report it." if failed else "Self-test passed.")
    return not failed


def _print_benchmark(runner: Runner, inputs: Any, repeats: int, pad: bool) -> None:
    seconds = runner.profile(inputs, repeats, pad=pad)
    cycles_a_ms = runner.manifest["target"]["clock_mhz"] * 1000
    estimates = {step["name"]: f"{step['cycles'] / cycles_a_ms:.3f}" for step in runner.dpu_steps()}
    print(f"{'subgraph':<20}{'measured ms':>14}{'estimated ms':>14}")
    outer = {step["name"] for variant in runner.manifest["variants"] for step in variant["steps"]}
    for name in (step["name"] for step in runner.all_steps() if step["name"] in seconds):
        label = name if name in outer else f"  {name}"
        print(f"{label:<20}{seconds[name] * 1000:>14.3f}{estimates.get(name, '-'):>14}")
    print(f"{'total':<20}{sum(seconds.get(name, 0) for name in outer) * 1000:>14.3f}")
    if seconds.keys() - outer:
        print("An indented subgraph lies in the loop or branch above it, and its times are for one iteration.")
    print("A measured DPU time includes rounding and copying its tensors; an estimate is the DPU's work alone.")
    if not runner.manifest["variants"][0]["states"]:
        start, calls = time.perf_counter(), repeats * runner.cores
        with ThreadPoolExecutor(runner.cores + 1) as threads:
            list(threads.map(lambda _: runner.run(inputs, pad=pad), range(calls)))
        print(f"{calls / (time.perf_counter() - start):.1f} calls a second on {runner.cores} DPU core(s)")


def main(folder: Path, usage: str | None, arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "inputs", nargs="*", help="array, image or sound files, or folders; without any, the self-test runs"
    )
    parser.add_argument("-o", "--output", help="the .npz file to write the outputs to")
    parser.add_argument("--draw", metavar="DIR", help="draw each picture's result into this folder")
    parser.add_argument("--score", type=float, default=0.25, help="the least score of a detection (default 0.25)")
    parser.add_argument("--selftest", action="store_true", help="check each DPU subgraph against stored outputs")
    parser.add_argument("--benchmark", action="store_true", help="print measured times beside the estimates")
    parser.add_argument("--repeats", type=int, default=20, help="how many runs --benchmark times (default 20)")
    parser.add_argument("--pad", action="store_true", help="fill a short input with zeros up to a compiled length")
    options = parser.parse_args(arguments)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if (options.output or options.draw) and not options.inputs:
        parser.error("-o and --draw need an input file")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        runner = load(folder)
        if (options.selftest or not (options.inputs or options.benchmark)) and not _print_selftest(runner):
            return 1
        if options.inputs:
            choices = {"output": options.output, "drawings": options.draw, "score": options.score, "pad": options.pad}
            print("\n".join(run_files(runner, options.inputs, **choices)))
        if options.benchmark:
            inputs = runner.read_inputs(options.inputs) if options.inputs else runner.example_inputs()
            _print_benchmark(runner, inputs, options.repeats, options.pad)
    except VaikitError as error:
        print("Error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 1
    except (LookupError, TypeError, ValueError) as error:  # Only a host checks the manifest.
        print(f"Error: the deployment is damaged ({error!r}). Copy the whole folder again.", file=sys.stderr)
        return 1
    return 0
