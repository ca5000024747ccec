"""Holds a program as one array for each field, so that long programs are encoded and checked at NumPy's speed."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import NoReturn

import numpy as np

from vaikit.errors import MachineCodeError
from vaikit.isa.table import BY_OPCODE, ENCODINGS, Encoding, Instruction

Columns = dict[str, np.ndarray]
"""This holds the fields of some instructions of one kind, by name. "index" holds their places in the program."""


class Listing:
    """A listing is a program whose every field is known to be in range."""

    def __init__(self, columns: dict[str, Columns]) -> None:
        self.columns = columns
        self.count = sum(len(kind["index"]) for kind in columns.values())
        self.opcodes, self.engines, self.dpdon, self.dpdby = np.zeros((4, self.count), np.int64)
        for name, kind in columns.items():
            self.opcodes[kind["index"]] = ENCODINGS[name].opcode
            self.engines[kind["index"]] = ENCODINGS[name].engine
            self.dpdon[kind["index"]] = kind["dpdon"]
            self.dpdby[kind["index"]] = kind["dpdby"]

    @classmethod
    def of(cls, instructions: Sequence[Instruction] | Listing) -> Listing:
        if isinstance(instructions, Listing):
            return instructions
        places: dict[str, list[int]] = {name: [] for name in ENCODINGS}
        for index, instruction in enumerate(instructions):
            if instruction.name not in places:
                raise MachineCodeError(f"Instruction {index} has the unknown name {instruction.name!r}.")
            places[instruction.name].append(index)
        return cls({name: _tabulate(ENCODINGS[name], instructions, indices) for name, indices in places.items()})

    def describe(self, index: int) -> str:
        """Returns an instruction's name and place, such as "CONV #12", for messages."""
        return f"{BY_OPCODE[self.opcodes[index]].name} #{index}"

    def configured(self, name: str) -> Columns:
        """Returns the CONV or ALU instructions, each with the fields of the INIT that governs it."""
        kind = self.columns[name]
        return _governing(self.columns[f"{name}INIT"], kind, name, f"{name}INIT") | kind

    def elew_operand(self, number: int) -> Columns:
        """Returns the ELEW instructions that have this operand, each with the fields of that operand's ELEWINIT."""
        elews, inits = self.columns["ELEW"], self.columns["ELEWINIT"]
        elews = select(elews, elews["num"] > number)
        return _governing(select(inits, inits["id"] == number), elews, "ELEW", f"ELEWINIT with id {number}") | elews


def select(columns: Columns, which: np.ndarray) -> Columns:
    return {name: values[which] for name, values in columns.items()}


def _governing(inits: Columns, users: Columns, user_name: str, init_name: str) -> Columns:
    latest = np.searchsorted(inits["index"], users["index"]) - 1
    if len(latest) and latest[0] < 0:
        raise MachineCodeError(f"{user_name} #{users['index'][0]} comes before any {init_name}.")
    return select(inits, latest)


def _tabulate(encoding: Encoding, instructions: Sequence[Instruction], indices: list[int]) -> Columns:
    defaults = encoding.defaults
    rows = ((defaults | instructions[index].fields).values() for index in indices)
    try:
        # Unlike NumPy, `array` refuses floats instead of truncating them.
        flat = np.frombuffer(array("q", list(chain.from_iterable(rows))), np.int64)
        table = flat.reshape(len(indices), len(defaults))
    except (TypeError, OverflowError, ValueError):
        _raise_for_bad_field(encoding, instructions, indices)
    limits = np.array([(field.minimum, field.maximum) for field in encoding.fields.values()])
    if ((table < limits[:, 0]) | (table > limits[:, 1])).any():
        _raise_for_bad_field(encoding, instructions, indices)
    return dict(zip(defaults, table.T, strict=True)) | {"index": np.array(indices, np.int64)}


def _raise_for_bad_field(encoding: Encoding, instructions: Sequence[Instruction], indices: list[int]) -> NoReturn:
    for index in indices:
        for name, value in instructions[index].fields.items():
            field = encoding.fields.get(name)
            if field is None:
                raise MachineCodeError(f"{encoding.name} #{index} has no field {name!r}.")
            if not isinstance(value, int | np.integer) or not field.minimum <= value <= field.maximum:
                raise MachineCodeError(
                    f"{encoding.name} #{index}: {name} is {value!r}, but must be an integer "
                    f"from {field.minimum} to {field.maximum}."
                )
    raise AssertionError("every field is in range")
