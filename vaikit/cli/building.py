"""These commands start from a model: compile, inspect and quantize."""

from pathlib import Path
from typing import Any

import click

from vaikit.cli import display
from vaikit.cli.command import PATH, main
from vaikit.cli.flags import calibration_flags, model_flags, options_from


@main.command("compile", short_help="Compile a model into a deployment folder.")
@model_flags
@click.option("-o", "--output", type=PATH, metavar="DIR", help="The deployment folder.  [default: build/NAME]")
@calibration_flags
@click.option("--allow-cpu-only", is_flag=True, help="Make a folder even if nothing can run on the DPU.")
@click.option("--pad", is_flag=True, help="Zeros at the end of an input do no harm: let `run` pad short ones.")
@click.option("--time-cpu", is_flag=True, help="Time the CPU subgraphs on this host. The report then varies.")
@click.option(
    "--backend", type=click.Choice(["native", "vitis"]), default="native", help="vitis runs AMD's vai_c_xir instead."
)
@click.option("--vitis-image", metavar="IMAGE", help="The Docker image to run vai_c_xir in, if it is not on PATH.")
@click.option(
    "--vitis-timeout",
    type=click.FloatRange(0, min_open=True),
    default=3600,
    metavar="SECONDS",
    help="How long vai_c_xir may take.  [default: 3600]",
)
def compile_command(model: Path, arch: str, output: Path | None, **flags: Any) -> None:
    """Compile MODEL into a folder that runs on the board, with a report of what runs where.

    MODEL is a Keras file, a SavedModel, a frozen GraphDef, ONNX, a quantized or compiled xmodel, the file that
    `vaikit quantize` wrote, or an earlier deployment folder.
    """
    if flags["vitis_image"] and flags["backend"] != "vitis":
        raise click.UsageError("--vitis-image goes with --backend vitis.")
    from vaikit.arch import resolve_target

    target = resolve_target(arch)
    from vaikit.compiler.jobs import compile_model
    from vaikit.deployment.contents import REPORT
    from vaikit.report import terminal

    with display.shown_progress() as progress:
        folder, report = compile_model(model, target, output, options_from(flags), progress)
    terminal.print_summary(report, [("Wrote", str(folder)), ("Report", str(folder / REPORT))])
    terminal.print_next("vaikit", "verify", folder)


@main.command(short_help="Show what would run where, and why.")
@model_flags
@click.option("--json", "as_json", is_flag=True, help="Print it all in the form of partition.json.")
@click.option(
    "--html",
    type=PATH,
    is_flag=False,
    flag_value="report.html",
    metavar="[FILE]",
    help="Write the report page, with the CPU subgraphs timed on this host.  [default: report.html]",
)
def inspect(model: Path, arch: str, as_json: bool, html: Path | None, **flags: Any) -> None:
    """Show what of MODEL would run on the DPU, and why the rest would not. It needs no data."""
    from vaikit.arch import resolve_target
    from vaikit.compiler import gates, jobs
    from vaikit.report import partition_json, render_html, terminal
    from vaikit.runtime.files import refuse_overwriting, staged_file

    refuse_overwriting(html, model)
    options = options_from(flags | {"time_cpu": html is not None})
    with display.shown_progress() as progress:
        report = jobs.inspect_model(model, resolve_target(arch), options, progress)
    if html:
        with staged_file(html) as path:
            path.write_text(render_html(report), encoding="utf-8", errors="replace")
    if as_json:
        display.print_json(partition_json(report))
    else:
        terminal.print_summary(report, [("Report", str(html))] if html else [], with_reasons=True)
    gates.require_placement(report.subgraphs, options)
    if not as_json:
        last = ["--calib", "DATA"] if report.placement.dpu_subgraphs else ["--allow-cpu-only"]
        terminal.print_next("vaikit", "compile", model, "--arch", arch, *_reading_flags(flags), *last)


def _reading_flags(flags: dict[str, Any]) -> list[str]:
    """Returns the given flags that decide the placement, as words for another command."""
    shapes = [
        f"{name}={','.join(map(str, shape))}".lstrip("=") for name, each in flags["shapes"].items() for shape in each
    ]
    values = {
        "--shape": shapes,
        "--inputs": flags["inputs"],
        "--outputs": flags["outputs"],
        "--custom-layers": filter(None, [flags["custom_layers"]]),
        "--bind": [f"{node}={function}" for node, function in flags["bind"].items()],
        "--cpu": flags["cpu"],
        "--placement": {flags["placement"]} - {"fastest"},
        "--attention": {flags["attention"]} - {"cpu"},
        "--min-dpu-share": {flags["min_dpu_share"]} - {None},
        "--max-dpu-subgraphs": {flags["max_dpu_subgraphs"]} - {None},
    }
    switches = [f"--{name.replace('_', '-')}" for name in ("trust", "approximate", "exact_activations") if flags[name]]
    return [word for flag, given in values.items() for value in given for word in (flag, str(value))] + switches


@main.command(short_help="Write the quantized model, which compile accepts.")
@model_flags
@click.option("-o", "--output", type=PATH, required=True, metavar="FILE", help="The file to write, such as q.onnx.")
@calibration_flags
def quantize(model: Path, arch: str, output: Path, **flags: Any) -> None:
    """Partition and quantize MODEL, and write it as one file that `vaikit compile` takes.

    A FILE that ends in .xmodel gets only the DPU subgraphs, as the XIR that AMD's vai_c_xir takes.
    """
    from vaikit.arch import resolve_target
    from vaikit.compiler.jobs import quantize_model
    from vaikit.ir.nodes import PYTHON
    from vaikit.report import terminal
    from vaikit.report.causes import with_bodies
    from vaikit.runtime.files import refuse_overwriting

    refuse_overwriting(output, model, flags["calib"])
    with display.shown_progress() as progress:
        report = quantize_model(model, resolve_target(arch), output, options_from(flags), progress)
    terminal.print_summary(report, [("Wrote", str(output))])
    holds_code = any(node.op == PYTHON for subgraph in report.subgraphs for node in with_bodies(subgraph.nodes))
    trust = ["--trust"] if holds_code else []
    terminal.print_next("vaikit", "compile", output, "--arch", arch, *trust)
