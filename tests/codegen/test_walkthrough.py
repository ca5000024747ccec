"""Holds the tables of docs/code-generation.md true. Run as a module, it writes them anew."""

import re
from itertools import groupby
from pathlib import Path

from tests.codegen.graphs import TARGETS, GraphBuilder
from vaikit import isa
from vaikit.codegen import generate
from vaikit.codegen.lowering import lower
from vaikit.codegen.planning.layouts import OpGraph
from vaikit.codegen.search import best_schedule
from vaikit.ir import ops

PAGE = Path(__file__).parents[2] / "docs" / "code-generation.md"
B512 = TARGETS[0]
NAMES = {ops.Conv: "convolution", ops.MaxPool: "pool"}


def network():
    build = GraphBuilder()
    build.apply(ops.MaxPool((2, 2), (2, 2)), build.conv(build.input(8, 16, 8), 8, (3, 3)))
    return build.graph()


def span(numbers):
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])


def tile_rows(tiles):
    for tile in tiles:
        reach = tile.op.window.reach(0, tile.rows)
        yield NAMES[type(tile.op.step.op)], span(tile.rows), f"{reach[0]} to {reach[-1]}"


def block_rows(tiles):
    strips = {"input": tiles[0].inputs[0].strip, "between": tiles[0].output.strip, "output": tiles[-1].output.strip}
    for name, strip in strips.items():
        size = 4 * strip.layout.rows_per_bank
        for number, block in sorted(strip.blocks.items()):
            banks = range(4 * block.bank_group, 4 * block.bank_group + 4)
            lines = range(block.address, block.address + strip.live_range.block_lines)
            yield name, span(range(number * size, (number + 1) * size)), span(banks), span(lines)


def instruction_rows(code):
    program = isa.decode(code)
    timing, awaited = isa.estimate(program, B512), isa.awaited_instructions(isa.Listing.of(program))
    for name, run in groupby(range(len(program)), key=lambda index: program[index].name):
        run = list(run)
        banks = [program[index].fields.get("bank_id", program[index].fields.get("bank_id_out")) for index in run]
        waits = ", ".join(f"{index} for {poster}" for index in run for poster in awaited.get(index, ()))
        shown = " ".join(str(bank) for bank in banks if bank is not None)
        yield span(run), name, shown, f"{timing.starts[run[0]]}-{timing.ends[run[-1]]}", waits


def current_page():
    tiles = best_schedule(OpGraph(*lower(network(), B512), B512)).order.tiles
    tables = {
        "Tile": tile_rows(tiles),
        "Image": block_rows(tiles),
        "Index": instruction_rows(generate(network(), B512).code),
    }
    page = PAGE.read_text()
    for title, rows in tables.items():
        body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        page, found = re.subn(rf"(\| {title} \|.*\n.*\n)(\|.*\n)*", rf"\g<1>{body}", page)
        assert found == 1
    return page


def test_the_page_shows_what_the_generator_does():
    assert PAGE.read_text() == current_page(), "Run python -m tests.codegen.test_walkthrough, and reread the prose."


if __name__ == "__main__":
    PAGE.write_text(current_page())
