"""This is the `vaikit` command. Each subcommand imports what it needs when it runs, so that --help is instant."""

import click

from vaikit import __version__
from vaikit.cli import building, machine, running
from vaikit.cli.command import Group, debug_option


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="vaikit")
@debug_option
def main() -> None:
    """Deploy neural networks on AMD's DPUCZDX8G, with no vendor tools.

    \b
      vaikit compile model.h5 --arch ZCU104 --calib samples.npy
      vaikit run build/model in.npz -o out.npz

    Exit status: 0 done; 1 a stated problem with the model, the data or the result; 2 wrong usage.
    """


for command in (
    building.compile_command,
    building.inspect,
    building.quantize,
    running.run,
    running.verify,
    running.evaluate,
    machine.simulate,
    machine.disasm,
    machine.targets,
    machine.probe,
):
    main.add_command(command)
