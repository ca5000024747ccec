"""The race check: two engines may share a bank line or DDR byte that one writes only in an order fixed by tokens.

Comparing every pair of instructions would be quadratic. Instead, vector clocks give each instruction the span of
another engine's instructions that it is not ordered with, and addresses are bucketed into cells. Only runs that share
both a span and a cell are compared exactly, and in sound code there are few of those.
"""

from collections.abc import Iterator
from itertools import chain, islice, permutations
from typing import NamedTuple

import numpy as np

from vaikit.isa import Engine, Listing, awaited_instructions, token_channels
from vaikit.sim.footprint import Footprint, Runs, bank_footprint, ddr_footprint
from vaikit.sim.geometry import spread
from vaikit.sim.program import ResolvedProgram

MAX_REPORTED = 20
_BATCH = 1 << 18
_DDR_REACH = 1 << 30


class Collision(NamedTuple):
    writer: int
    other: int
    space: int
    address: int
    runs: tuple[Runs, Runs]

    @property
    def in_step(self) -> bool:
        """Both runs pass over the same addresses in the same order."""
        return bool(self.runs[0].start == self.runs[1].start and self.runs[0].stride == self.runs[1].stride)


def find_races(code: ResolvedProgram) -> list[str]:
    """Returns the first races and left-over tokens of a program within the DPU's limits. A deadlock is an error."""
    clocks = _vector_clocks(code.listing)
    banks = bank_footprint(code)
    races = chain(
        _self_overwrites(code, banks),
        _describe_races(code.listing, clocks, banks, code.target.bank_depth, "line {1} of bank {0}"),
        _describe_races(code.listing, clocks, ddr_footprint(code), _DDR_REACH, "byte {1} of region {0}"),
    )
    return [*islice(races, MAX_REPORTED), *_left_over_tokens(code.listing)]


def _self_overwrites(code: ResolvedProgram, banks: Footprint) -> Iterator[str]:
    """An engine writes results while it is still reading, so only an ELEW may work in place, and only exactly."""
    indices = np.arange(code.listing.count)
    elews = set(code.elews["index"].tolist())
    seen = set()
    for race in collisions(banks.writes, banks.reads, (indices - 1, indices + 1), code.target.bank_depth):
        if race.writer not in seen and not (race.in_step and race.writer in elews):
            seen.add(race.writer)
            yield f"race: {code.listing.describe(race.writer)} overwrites its own input in bank {race.space}"


def _left_over_tokens(listing: Listing) -> Iterator[str]:
    for channel in token_channels(listing):
        if len(left := channel.posts[len(channel.takes) :]):
            yield (
                f"{listing.describe(left[0])} posts a token that the {channel.sink.name.lower()} engine never takes "
                f"({len(left)} left over, which would upset the next run)"
            )


def _vector_clocks(listing: Listing) -> np.ndarray:
    """Returns, for each instruction and engine, that engine's last instruction that is certain to come first, or -1."""
    awaited = awaited_instructions(listing)
    latest = [[-1] * len(Engine) for _ in Engine]
    clocks: list[list[int]] = []
    for index, engine in enumerate(listing.engines.tolist()):
        clock = latest[engine].copy()
        for poster in awaited.get(index, ()):
            clock = list(map(max, clock, clocks[poster]))
        clock[engine] = index
        latest[engine] = clock
        clocks.append(clock)
    return np.array(clocks, np.int64).reshape(-1, len(Engine))


def _describe_races(listing: Listing, clocks: np.ndarray, footprint: Footprint, size: int, place: str) -> Iterator[str]:
    def by_engine(runs: Runs) -> list[Runs]:
        return [runs.take(listing.engines[runs.instruction] == engine) for engine in Engine]

    reads, writes = by_engine(footprint.reads), by_engine(footprint.writes)
    seen = set()
    for engine, other in permutations(Engine, 2):
        others = np.flatnonzero(listing.engines == other)
        # The other engine's instructions that an instruction is not ordered with lie strictly between these two.
        first_after = np.append(others, listing.count)[np.searchsorted(clocks[others, engine], np.arange(len(clocks)))]
        spans = clocks[:, other], first_after
        for verb, runs in (("reads", reads[other]), ("writes", writes[other])):
            for race in collisions(writes[engine], runs, spans, size):
                if (pair := frozenset((race.writer, race.other))) not in seen:
                    seen.add(pair)
                    yield (
                        f"race: {listing.describe(race.writer)} writes {place.format(race.space, race.address % size)} "
                        f"and {listing.describe(race.other)} {verb} it, with no chain of tokens between them"
                    )


def collisions(writes: Runs, others: Runs, spans: tuple[np.ndarray, np.ndarray], size: int) -> Iterator[Collision]:
    """Yields the pairs of runs that meet, where the other's instruction lies strictly within the writer's span."""
    if not len(writes.start) or not len(others.start):
        return
    # Cells of the mean run's length keep the number of (run, cell) pairs within a few times the number of runs.
    cell_size = int(np.concatenate([runs.end - runs.start for runs in (writes, others)]).mean()) + 1
    program_length = len(spans[0]) + 1
    other_runs, other_cells = _cells(others, cell_size, size)
    keys = other_cells * program_length + others.instruction[other_runs]
    order = np.argsort(keys)
    keys, other_runs = keys[order], other_runs[order]

    write_runs, write_cells = _cells(writes, cell_size, size)
    last_before, first_after = (span[writes.instruction[write_runs]] for span in spans)
    first = np.searchsorted(keys, write_cells * program_length + last_before, side="right")
    stop = np.searchsorted(keys, write_cells * program_length + first_after)
    for owner, number in _spread_in_batches(stop - first):
        yield from _overlaps(writes.take(write_runs[owner]), others.take(other_runs[first[owner] + number]))


def _cells(runs: Runs, cell_size: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    first = np.maximum(runs.start, 0) // cell_size
    owner, number = spread((np.minimum(runs.end, size) - 1) // cell_size - first + 1)
    return owner, runs.space[owner] * (size // cell_size + 1) + first[owner] + number


def _overlaps(ones: Runs, others: Runs) -> Iterator[Collision]:
    """Compares the runs pair by pair: each piece of the one against the first piece of the other that could meet it."""
    in_reach = (ones.start < others.end) & (others.start < ones.end)
    for pair, piece in _spread_in_batches(ones.pieces * in_reach):
        one, other = ones.take(pair), others.take(pair)
        start = one.start + piece * one.stride
        other_piece = np.maximum((start - other.start - other.width) // other.stride + 1, 0)
        other_start = other.start + other_piece * other.stride
        hits = np.flatnonzero((other_piece < other.pieces) & (other_start < start + one.width))
        for hit in hits[np.unique(pair[hits], return_index=True)[1]]:
            writer, user, address = one.take(hit), other.take(hit), int(max(start[hit], other_start[hit]))
            yield Collision(int(writer.instruction), int(user.instruction), int(writer.space), address, (writer, user))


def _spread_in_batches(counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Works like `spread`, a bounded number of pairs at a time."""
    ends = np.cumsum(counts)
    total = int(counts.sum())
    for first in range(0, total, _BATCH):
        places = np.arange(first, min(first + _BATCH, total))
        owner = np.searchsorted(ends, places, side="right")
        yield owner, places - (ends[owner] - counts[owner])
