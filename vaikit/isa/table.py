"""This is the one table of the instruction set, behind encoding, decoding and disassembly."""

import re
from dataclasses import dataclass
from enum import IntEnum

OPCODE_SHIFT = 28


class Engine(IntEnum):
    """The four engines run at once. The value is the engine's bit number in `dpdon` and `dpdby`."""

    LOAD = 0
    SAVE = 1
    CONV = 2
    MISC = 3


class Activation(IntEnum):
    """These are the values of `act_type`."""

    NONE = 0
    RELU = 1
    LEAKY_RELU = 3
    RELU6 = 4


class AluMode(IntEnum):
    """These are the values of ALUINIT's `exec_mode`."""

    DEPTHWISE = 0
    AVERAGE_POOL = 2
    MAX_POOL = 3
    DEPTHWISE_NO_BIAS = 6
    HARD_SIGMOID = 7


@dataclass(frozen=True)
class Field:
    """A field lies in one word, and is stored as its value less `minimum`."""

    word: int
    lowest_bit: int
    bits: int
    minimum: int

    @property
    def maximum(self) -> int:
        return self.minimum + (1 << self.bits) - 1


@dataclass(frozen=True)
class Encoding:
    """An encoding is the layout of one kind of instruction. `fields` are in assembly order."""

    name: str
    opcode: int
    engine: Engine
    words: int
    fields: dict[str, Field]
    defaults: dict[str, int]


def _encoding(name: str, opcode: int, engine: Engine, *words: str) -> Encoding:
    """Each word lists its fields as `name[high:low]`, or `name-1[high:low]` where the value less one is stored."""
    layouts = (f"dpdon[27:24] dpdby[23:20] {words[0]}", *words[1:])
    fields = {
        field: Field(word, int(low), int(high) - int(low) + 1, minimum=1 if less_one else 0)
        for word, layout in enumerate(layouts)
        for field, less_one, high, low in re.findall(r"(\w+)(-1)?\[(\d+):(\d+)\]", layout)
    }
    return Encoding(name, opcode, engine, len(words), fields, {key: field.minimum for key, field in fields.items()})


_ENCODINGS = (
    _encoding(
        "LOAD",
        0,
        Engine.LOAD,
        "bank_id[19:14] bank_addr[11:0]",
        "jump_read-1[25:10] jump_write-1[9:0]",
        "pad_idx-1[31:27] channel-1[23:10] length-1[9:0]",
        "pad_start[31:27] pad_end[26:22] mode_avg[21:20] broadcast[19:16] const_value[15:8] reg_id[2:0]",
        "ddr_addr[28:0]",
    ),
    _encoding(
        "SAVE",
        4,
        Engine.SAVE,
        "bank_id[19:14] bank_addr[11:0]",
        "hp_id[30:29] argmax[28:27] jump_write-1[25:10] jump_read-1[9:0]",
        "channel-1[21:10] length-1[9:0]",
        "const_en[16:16] const_value[15:8] reg_id[2:0]",
        "ddr_addr[28:0]",
    ),
    _encoding(
        "CONVINIT",
        9,
        Engine.CONV,
        "act_type[19:16] shift_cut[15:10] jump_read-1[9:0]",
        "stride_out-1[31:28] shift_bias[15:10] jump_read_endl-1[9:0]",
        "stride_h-1[31:28] kernel_h-1[27:24] valid_pixel_parallel-1[15:13] stride_offset_in[12:10] jump_write-1[9:0]",
        "stride_w-1[31:28] kernel_w-1[27:24] stride_offset_out[12:10] jump_write_endl-1[9:0]",
    ),
    _encoding(
        "CONV",
        8,
        Engine.CONV,
        "pad_left[19:16] pad_top[15:12] bank_addr_in[11:0]",
        "channel_group-1[31:24] pad_right[19:16] pad_bottom[15:12] bank_addr_out[11:0]",
        "length-1[31:22] bank_id_in[17:12] bank_addr_weights[11:0]",
        "bank_addr_in_1[29:18] bank_id_out[17:12] bank_addr_bias[11:0]",
        "channel_offset[28:24] bank_addr_in_3[23:12] bank_addr_in_2[11:0]",
    ),
    _encoding(
        "ALUINIT",
        1,
        Engine.MISC,
        "exec_mode[19:16] kernel_h-1[15:8] kernel_w-1[7:0]",
        "stride_h-1[31:24] stride_w-1[23:16] stride_offset_in[15:8] stride_offset_out[7:0]",
        "stride_out-1[31:24] channel_group-1[23:16] channel_offset[15:11] length-1[10:0]",
        "shift_prelu_p[27:22] act_type[21:18] shift_bias[17:12] shift_cut[11:6] shift_prelu_n[5:0]",
        "multi_factor[30:23] jump_read-1[22:13] jump_read_endl-1[12:0]",
        "jump_read_weights[31:23] jump_write-1[22:13] jump_write_endl-1[12:0]",
    ),
    _encoding(
        "ALU",
        2,
        Engine.MISC,
        "bank_id_out[19:14] bank_addr_out[13:0]",
        "pad_bottom[30:23] valid_pixel_parallel-1[22:20] bank_id_in[19:14] bank_addr_in[13:0]",
        "pad_top[29:26] pad_left[25:22] pad_right[21:14] bank_addr_in_1[13:0]",
        "kernel_d-1[31:28] bank_addr_weights[27:14] bank_addr_in_2[13:0]",
        "bank_addr_bias[27:14] bank_addr_in_3[13:0]",
    ),
    _encoding(
        "ELEWINIT",
        13,
        Engine.MISC,
        "bank_id_in[19:14] share_pp[13:13]",
        "jump_bank-1[31:29] id[28:27] jump_read_endl-1[26:14] bank_addr_in[13:0]",
        "shift_read[15:12] jump_read[11:0]",
    ),
    _encoding(
        "ELEW",
        14,
        Engine.MISC,
        "bank_id_out[19:14] elew_type[13:12] act_type[11:11] length-1[10:0]",
        "valid_pixel_parallel-1[31:29] num-1[28:27] jump_write_endl-1[26:14] bank_addr_out[13:0]",
        "channel_group-1[24:17] shift_write[16:12] jump_write-1[11:0]",
    ),
    _encoding("END", 7, Engine.SAVE, ""),
)

ENCODINGS = {encoding.name: encoding for encoding in _ENCODINGS}
BY_OPCODE = {encoding.opcode: encoding for encoding in _ENCODINGS}


@dataclass(slots=True)
class Instruction:
    """An instruction's `fields` hold true values, all unsigned; a field left out takes its smallest value."""

    name: str
    fields: dict[str, int]

    @property
    def engine(self) -> Engine:
        return ENCODINGS[self.name].engine

    def complete_fields(self) -> dict[str, int]:
        """Returns every field, in assembly order."""
        return ENCODINGS[self.name].defaults | self.fields
