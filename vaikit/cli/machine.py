"""These commands take any compiled xmodel, AMD's or ours, or describe a target."""

from collections import Counter
from pathlib import Path

import click

from vaikit.cli.command import PATH, main
from vaikit.errors import ModelError


@main.command(short_help="Run any xmodel's machine code on the simulator.")
@click.argument("path", type=PATH, metavar="X.xmodel")
@click.argument("inputs", type=PATH, metavar="IN.npz")
@click.option("-o", "--output", type=PATH, metavar="OUT.npz", help="Write the int8 outputs there, by tensor name.")
def simulate(path: Path, inputs: Path, output: Path | None) -> None:
    """Run every DPU subgraph of X.xmodel on the simulator.

    IN.npz holds int8 arrays by tensor name, also for what CPU subgraphs would supply, since those are not run.
    """
    from vaikit import runtime, sim, xmodel
    from vaikit.runtime.files import refuse_overwriting

    refuse_overwriting(output, path, inputs)
    graph = xmodel.read_xmodel(path)
    arrays = runtime.read_arrays(inputs)
    names = {port.name for program in xmodel.dpu_subgraphs(graph) for port in program.inputs}
    if len(names) == len(arrays) == 1:
        arrays = dict(zip(names, arrays.values(), strict=True))
    outputs = sim.simulate(graph, arrays)
    if output:
        runtime.write_arrays(output, outputs)
    click.echo("\n".join(runtime.describe_outputs(outputs)))


@main.command(short_help="Print an xmodel's machine code, or what it costs.")
@click.argument("path", type=PATH, metavar="X.xmodel")
@click.option("--stats", is_flag=True, help="Print its estimated cycles and DDR traffic instead.")
def disasm(path: Path, stats: bool) -> None:
    """Print the machine code of X.xmodel in AMD's assembly text."""
    from vaikit import isa, xmodel
    from vaikit.runtime import printable

    programs = xmodel.dpu_subgraphs(xmodel.read_xmodel(path))
    if not programs:
        raise ModelError(f"{path} has no DPU subgraph. If it is only quantized, compile it first.")
    totals: Counter[str] = Counter()
    busy: Counter[isa.Engine] = Counter()
    for program in programs:
        title = f"# {printable(program.name)} ({program.target.name}, fingerprint {program.fingerprint:#x})"
        if not stats:
            click.echo("\n".join([title, *isa.disassemble(isa.decode(program.code))]))
            continue
        listing = isa.decode_listing(program.code)
        timing = isa.estimate(listing, program.target)
        shares = (f"{engine.name.lower()} {time / max(timing.cycles, 1):.0%}" for engine, time in timing.busy.items())
        click.echo(f"{title}: takes {timing.cycles:,}; busy: {', '.join(shares)}")
        contended = isa.estimate(listing, program.target, contended=True)
        totals.update(cycles=timing.cycles, contended_cycles=contended.cycles, ddr_bytes=timing.ddr_bytes)
        totals.update(instructions=listing.count, code_bytes=len(program.code))
        busy.update(timing.busy)
    if stats:
        click.echo("\n".join(f"{name}: {total}" for name, total in totals.items()))
        click.echo(f"busiest_engine: {max(busy.values())}")


@main.command(short_help="List the boards, their images and their fingerprints.")
def targets() -> None:
    """List what --arch takes. The fingerprint must equal the one that `xdputil query` prints on the board."""
    from vaikit.arch import BOARDS
    from vaikit.arch.target import NAMED_FINGERPRINTS

    click.echo(f"{'--arch':<23}{'Fingerprint':<19}{'Cores':<11}{'Clock':<9}Image")
    for board in BOARDS:
        cores = f"{board.cores} x {board.target.size}"
        click.echo(f"{board.spec:<23}{board.fingerprint:<#19x}{cores:<11}{board.clock_mhz} MHz  {board.image_title}")
    click.echo()
    for name, fingerprint in NAMED_FINGERPRINTS.items():
        click.echo(f"{name:<23}{fingerprint:#x}")
    click.echo("\nFor any other DPUCZDX8G, give its fingerprint, its arch.json, or saved `xdputil query` output.")


@main.command(short_help="Write a folder that tests and times a real board.")
@click.option("-a", "--arch", required=True, metavar="ARCH", help="The board's DPU, as for `vaikit compile`.")
@click.option("-o", "--output", type=PATH, default="build/probe", metavar="DIR", help="By default, build/probe.")
def probe(arch: str, output: Path) -> None:
    """Write a folder whose run.py tries each unproven form of instruction on a board, and times its DPU and CPU.

    There it writes board.json. Given as --arch, that sets the cost model and unlocks the forms that passed.
    """
    from vaikit.arch import resolve_target
    from vaikit.probe.folder import write_probe

    write_probe(resolve_target(arch), output)
    click.echo(f"Wrote {output}. Copy it to the board, and there run: python3 run.py")
    click.echo("A trial may hang the DPU, so use a board that you can reboot.")
