"""Simulates the banks and DDR."""

from functools import cache, lru_cache

import numpy as np

from vaikit.arch import Target

_GARBAGE_PERIOD = 65_537  # a prime, so that no stride of a program lines up with it

BankIds = np.ndarray | range
Starts = np.ndarray | int
"""Each row has a bank and a first line. Rows that start at one line of successive banks have a range and an int."""


@cache
def _garbage_block(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(-128, 128, _GARBAGE_PERIOD, np.int8)


def garbage(size: int, seed: int) -> np.ndarray:
    """Returns what memory holds before it is written, so that code which depends on that gives wrong answers."""
    return np.resize(_garbage_block(seed), size)


def strided(array: np.ndarray, offset: int, count: int, jump: int, width: int) -> np.ndarray:
    """Returns a view of `count` pieces of `width` bytes."""
    return np.ndarray((count, width), np.int8, array, offset, (jump, 1))


@lru_cache(maxsize=256)
def _line_offsets(pixels: int, jump: int, lines: int) -> np.ndarray:
    return (np.arange(pixels)[:, None] * jump + np.arange(lines)).ravel()


class Banks:
    """In the on-chip banks, pixels are `jump` lines apart, and line addresses wrap."""

    def __init__(self, target: Target, seed: int) -> None:
        self.depth, self.lanes = target.bank_depth, target.channel_parallel
        self.bytes = garbage(target.bank_count * self.depth * self.lanes, seed)
        # One element for each line, which NumPy gathers and scatters much faster than rows of bytes.
        self.lines = self.bytes.view(f"V{self.lanes}")

    def read_row(self, bank: int, line: int, pixels: int, jump: int, lines: int) -> np.ndarray:
        """Returns [pixel, byte], which may be a view of the bank."""
        if (view := self._view(bank, line, pixels, jump, lines)) is not None:
            return view
        return self.read_rows(np.array([bank]), np.array([line]), pixels, jump, lines)[0]

    def write_row(self, bank: int, line: int, jump: int, values: np.ndarray) -> None:
        """Writes [pixel, byte], filling the rest of each pixel's last line with zeros."""
        pixels, width = values.shape
        lines = -(-width // self.lanes)
        view = self._view(bank, line, pixels, jump, lines)
        row = np.empty((pixels, lines * self.lanes), np.int8) if view is None else view
        if width % self.lanes:
            row[:, width:] = 0
        row[:, :width] = values
        if view is None:
            self.write_rows(np.array([bank]), np.array([line]), jump, row[None])

    def read_rows(self, banks: BankIds, starts: Starts, pixels: int, jump: int, lines: int) -> np.ndarray:
        """Returns a copy of [row, pixel, byte]."""
        block = self._block(banks, starts, pixels, jump, lines)
        found = self.lines.take(self._places(banks, starts, pixels, jump, lines)) if block is None else block.copy()
        return found.view(np.int8).reshape(len(banks), pixels, lines * self.lanes)

    def write_rows(self, banks: BankIds, starts: Starts, jump: int, values: np.ndarray) -> None:
        """Writes [row, pixel, byte], in whole lines."""
        pixels, lines, flat = values.shape[1], values.shape[2] // self.lanes, values.ravel().view(self.lines.dtype)
        # Where pixels overlap, the last must win, which only `put` promises.
        if jump >= lines and (block := self._block(banks, starts, pixels, jump, lines)) is not None:
            block[:] = flat.reshape(block.shape)
        else:
            self.lines.put(self._places(banks, starts, pixels, jump, lines), flat)

    def _block(self, banks: BankIds, start: Starts, pixels: int, jump: int, lines: int) -> np.ndarray | None:
        """Returns the rows themselves as [row, pixel, line], if they lie alike in successive banks and do not wrap."""
        if not isinstance(banks, range) or (line := start % self.depth) + (pixels - 1) * jump + lines > self.depth:
            return None
        offset, strides = (banks.start * self.depth + line) * self.lanes, (self.depth * self.lanes, jump * self.lanes)
        return np.ndarray((len(banks), pixels, lines), self.lines.dtype, self.bytes, offset, (*strides, self.lanes))

    def _view(self, bank: int, line: int, pixels: int, jump: int, lines: int) -> np.ndarray | None:
        """Returns the row itself, unless it wraps."""
        if line + (pixels - 1) * jump + lines > self.depth:
            return None
        lanes = self.lanes
        return strided(self.bytes, (bank * self.depth + line) * lanes, pixels, jump * lanes, lines * lanes)

    def _places(self, banks: BankIds, starts: Starts, pixels: int, jump: int, lines: int) -> np.ndarray:
        if isinstance(banks, range):
            banks, starts = np.array(banks), np.full(len(banks), starts)
        places = np.asarray(starts)[:, None] + _line_offsets(pixels, jump, lines)
        places &= self.depth - 1  # the depth is a power of two
        places += (banks * self.depth)[:, None]
        return places
