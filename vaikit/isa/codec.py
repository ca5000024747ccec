"""Between instructions, machine code and AMD's assembly text."""

from collections.abc import Sequence

import numpy as np

from vaikit.errors import MachineCodeError
from vaikit.isa.columns import Columns, Listing
from vaikit.isa.table import FORMS, OPCODE_SHIFT, Form, Instruction

_WORD = np.dtype("<u4")
_WORDS_BY_OPCODE = [next((form.words for form in FORMS.values() if form.opcode == code), 0) for code in range(16)]
_DAMAGED = "The code is damaged, or is not for the DPUCZDX8G ISA1."


def encode(instructions: Sequence[Instruction] | Listing) -> bytes:
    """Machine code for the instructions. A field that is unknown or out of range is an error."""
    listing = Listing.of(instructions)
    sizes = np.array(_WORDS_BY_OPCODE)[listing.opcodes]
    offsets = np.cumsum(sizes) - sizes
    words = np.zeros(sizes.sum(), _WORD)
    for name, columns in listing.columns.items():
        form = FORMS[name]
        words[offsets[columns["index"], None] + np.arange(form.words)] = _pack(form, columns)
    return words.tobytes()


def decode(code: bytes) -> list[Instruction]:
    """The instructions in some machine code, each with all its fields."""
    by_index = {}
    for name, columns in decode_listing(code).columns.items():
        names = list(FORMS[name].fields)
        rows = zip(*(columns[field].tolist() for field in names), strict=True)
        for index, row in zip(columns["index"].tolist(), rows, strict=True):
            by_index[index] = Instruction(name, dict(zip(names, row, strict=True)))
    return [by_index[index] for index in range(len(by_index))]


def decode_listing(code: bytes) -> Listing:
    """Like `decode`, but much quicker where the program is only to be checked or timed."""
    if len(code) % _WORD.itemsize:
        raise MachineCodeError(f"Machine code of {len(code)} bytes is not a whole number of words. {_DAMAGED}")
    words = np.frombuffer(code, _WORD).astype(np.int64)
    offsets = np.array(_instruction_offsets((words >> OPCODE_SHIFT).tolist()), np.int64)
    opcodes = words[offsets] >> OPCODE_SHIFT
    kinds = {}
    for form in FORMS.values():
        indices = np.flatnonzero(opcodes == form.opcode)
        stored = words[offsets[indices, None] + np.arange(form.words)]
        kinds[form.name] = {"index": indices} | {
            name: ((stored[:, field.word] >> field.lowest_bit) & ((1 << field.bits) - 1)) + field.minimum
            for name, field in form.fields.items()
        }
        stray = indices[(_pack(form, kinds[form.name]) != stored).any(axis=1)]
        if len(stray):
            raise MachineCodeError(f"{form.name} #{stray[0]} sets bits that belong to no field. {_DAMAGED}")
    return Listing(kinds)


def disassemble(instructions: Sequence[Instruction]) -> list[str]:
    """One line for each instruction, in the text that AMD's tools keep in `ac_code`."""
    templates = {
        form.name: " ".join([form.name, "{:04b} {:04b}", *(f"{name} {{}}" for name in list(form.fields)[2:])])
        for form in FORMS.values()
    }
    return [templates[each.name].format(*each.complete_fields().values()) for each in instructions]


def _pack(form: Form, columns: Columns) -> np.ndarray:
    words = np.zeros((form.words, len(columns["index"])), np.int64)
    words[0] = form.opcode << OPCODE_SHIFT
    for name, field in form.fields.items():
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
