"""Defines the DPUCZDX8G's instruction set: machine code, assembly text and the timing of programs."""

from vaikit.isa.codec import decode, decode_listing, disassemble, encode
from vaikit.isa.columns import Columns, Listing, select
from vaikit.isa.table import ENCODINGS, Activation, AluMode, Engine, Instruction
from vaikit.isa.timing import estimate
from vaikit.isa.tokens import awaited_instructions, token_channels

__all__ = [
    "ENCODINGS",
    "Activation",
    "AluMode",
    "Columns",
    "Engine",
    "Instruction",
    "Listing",
    "awaited_instructions",
    "decode",
    "decode_listing",
    "disassemble",
    "encode",
    "estimate",
    "select",
    "token_channels",
]
