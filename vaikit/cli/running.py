"""These commands start from a deployment folder: run, verify and evaluate."""

from pathlib import Path
from typing import Any

import click

from vaikit.cli import display
from vaikit.cli.command import PATH, main
from vaikit.errors import DeploymentError


@main.command(short_help="Run a deployment on some inputs.")
@click.argument("folder", type=PATH, metavar="DIR")
@click.argument("inputs", type=PATH, nargs=-1, required=True, metavar="IN.npz")
@click.option("-o", "--output", type=PATH, metavar="OUT.npz", help="Write the outputs there, by name.")
@click.option(
    "--on",
    type=click.Choice(["sim", "reference", "float", "board"]),
    default="sim",
    help="sim (the default) runs the machine code; reference gives the same bytes, faster; float runs the model as "
    "it was imported; board uses the DPU.",
)
@click.option("--pad", is_flag=True, help="Fill a short input with zeros up to a compiled length.")
@click.option("--draw", "drawings", type=PATH, metavar="DIR", help="Draw each picture's result into this folder.")
@click.option(
    "--score", type=click.FloatRange(0, 1), default=0.25, show_default=True, help="A detection's least score."
)
def run(folder: Path, inputs: tuple[Path, ...], output: Path | None, on: str, **choices: Any) -> None:
    """Run the deployment in DIR on a batch of any size.

    IN.npz holds an array for each input, by name. Anything that --calib takes will do too, such as a folder of
    pictures. If the deployment has a --task, each picture's result is printed.
    """
    from vaikit.deployment.host import open_runner
    from vaikit.runtime import printable
    from vaikit.runtime.listing import run_files

    with display.shown_progress() as progress:
        runner = open_runner(folder, on)
        lines = run_files(runner, inputs, output=output, progress=lambda *step: progress("Running", *step), **choices)
    click.echo("\n".join(lines))
    if output:
        click.echo(f"Wrote {printable(output)}")


@main.command(short_help="Check a deployment as far as that can be done without a board.")
@click.argument("folder", type=PATH, metavar="DIR")
@click.argument("inputs", type=PATH, nargs=-1, metavar="[IN.npz]")
def verify(folder: Path, inputs: tuple[Path, ...]) -> None:
    """Check the deployment in DIR: its files, races, proven forms, simulator against reference, error against float.

    The error is measured on IN.npz, or else on noise.
    """
    from vaikit.deployment.verify import verify as verify_folder
    from vaikit.report import terminal

    with display.shown_progress() as progress:
        checks = verify_folder(folder, inputs, progress)
    terminal.print_checks(checks)
    if failed := [check.title for check in checks if check.passed is False]:
        raise DeploymentError(f"{folder} fails verification ({'; '.join(failed)}). Do not deploy it: compile again.")
    terminal.print_next("vaikit", "run", folder, inputs[0] if inputs else "IN.npz", "-o", "OUT.npz")


@main.command(short_help="Compare float and int8 on your data, and rank the layers by harm.")
@click.argument("folder", type=PATH, metavar="DIR")
@click.argument("data", type=PATH)
@click.option(
    "--labels",
    type=PATH,
    metavar="PATH",
    help="A table of classes, COCO's JSON, or a folder of YOLO's labels or of masks.",
)
@click.option(
    "--task",
    type=click.Choice(["classify", "detect", "segment"]),
    help="Measure top-1, mAP or mIoU.  [default: as compiled]",
)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Use at most N samples.")
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON, with every layer.")
def evaluate(folder: Path, data: Path, as_json: bool, **choices: Any) -> None:
    """Run the float and the quantized model of DIR side by side on DATA, which has any form that --calib takes.

    Labels come from --labels, from an array called "labels" in a .npz file, from a sub-folder for each class,
    or from YOLO's labels/ beside images/.
    """
    from vaikit.deployment.verify import evaluate as evaluate_folder
    from vaikit.report import terminal
    from vaikit.report.partition_json import evaluation_json

    with display.shown_progress() as progress:
        evaluation = evaluate_folder(folder, data, progress=progress, **choices)
    if as_json:
        display.print_json(evaluation_json(evaluation))
    else:
        terminal.print_evaluation(evaluation)
