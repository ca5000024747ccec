"""Converts between instructions, machine code and AMD's assembly text."""

from collections.abc import Sequence

import numpy as np

from vaikit.errors import MachineCodeError
from vaikit.isa.columns import Columns, Listing
from vaikit.isa.table import BY_OPCODE, ENCODINGS, OPCODE_SHIFT, Encoding, Instruction

_WORD = np.dtype("<u4")
_WORDS_BY_OPCODE = [BY_OPCODE[code].words if code in BY_OPCODE else 0 for code in range(16)]
_DAMAGED = "The code is damaged, or is not for the DPUCZDX8G ISA1."


def encode(instructions: Sequence[Instruction] | Listing) -> bytes:
    """Returns machine code for the instructions. A field that is unknown or out of range is an error."""
    listing = Listing.of(instructions)
    sizes = np.array(_WORDS_BY_OPCODE)[listing.opcodes]
    offsets = np.cumsum(sizes) - sizes
    words = np.zeros(sizes.sum(), _WORD)
    for name, columns in listing.columns.items():
        encoding = ENCODINGS[name]
        words[offsets[columns["index"], None] + np.arange(encoding.words)] = _pack(encoding, columns)
    return words.tobytes()


def decode(code: bytes) -> list[Instruction]:
    """Returns the instructions in some machine code, each with all its fields."""
    by_index = {}
    for name, columns in decode_listing(code).columns.items():
        names = list(ENCODINGS[name].fields)
        rows = zip(*(columns[field].tolist() for field in names), strict=True)
        for index, row in zip(columns["index"].tolist(), rows, strict=True):
            by_index[index] = Instruction(name, dict(zip(names, row, strict=True)))
    return [by_index[index] for index in range(len(by_index))]


def decode_listing(code: bytes) -> Listing:
    """Works like `decode`, but is much quicker where the program is only to be checked or timed."""
    if len(code) % _WORD.itemsize:
        raise MachineCodeError(f"Machine code of {len(code)} bytes is not a whole number of words. {_DAMAGED}")
    words = np.frombuffer(code, _WORD).astype(np.int64)
    offsets = np.array(_instruction_offsets((words >> OPCODE_SHIFT).tolist()), np.int64)
    opcodes = words[offsets] >> OPCODE_SHIFT
    kinds = {}
    for encoding in ENCODINGS.values():
        indices = np.flatnonzero(opcodes == encoding.opcode)
        stored = words[offsets[indices, None] + np.arange(encoding.words)]
        kinds[encoding.name] = {"index": indices} | {
            name: ((stored[:, field.word] >> field.lowest_bit) & ((1 << field.bits) - 1)) + field.minimum
            for name, field in encoding.fields.items()
        }
        stray = indices[(_pack(encoding, kinds[encoding.name]) != stored).any(axis=1)]
        if len(stray):
            raise MachineCodeError(f"{encoding.name} #{stray[0]} sets bits that belong to no field. {_DAMAGED}")
    return Listing(kinds)


def disassemble(instructions: Sequence[Instruction]) -> list[str]:
    """Returns one line for each instruction, in the text that AMD's tools keep in `ac_code`."""
    templates = {}
    for name, encoding in ENCODINGS.items():
        _dpdon, _dpdby, *named = encoding.fields
        templates[name] = " ".join([name, "{:04b} {:04b}", *(f"{field} {{}}" for field in named)])
    return [templates[each.name].format(*each.complete_fields().values()) for each in instructions]


def _pack(encoding: Encoding, columns: Columns) -> np.ndarray:
    words = np.zeros((encoding.words, len(columns["index"])), np.int64)
    words[0] = encoding.opcode << OPCODE_SHIFT
    for name, field in encoding.fields.items():
        words[field.word] |= (columns[name] - field.minimum) << field.lowest_bit
    return words.T


def _instruction_offsets(opcodes: list[int]) -> list[int]:
    offsets: list[int] = []
    offset = 0
    while offset < len(opcodes):
        size = _WORDS_BY_OPCODE[opcodes[offset]]
        if not size:
            raise MachineCodeError(f"Instruction {len(offsets)} has the unknown opcode {opcodes[offset]}. {_DAMAGED}")
        offsets.append(offset)
        offset += size
    if offset > len(opcodes):
        raise MachineCodeError(f"The machine code stops in the middle of instruction {len(offsets) - 1}. {_DAMAGED}")
    return offsets
