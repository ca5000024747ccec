"""The instruction set once more, a line at a time and in exact fractions: slow, but plain enough to trust."""

import math
from fractions import Fraction
from itertools import product

import numpy as np

from vaikit.isa import Engine


class Oracle:
    """Runs instructions, and records which lines and bytes each one reads and writes."""

    def __init__(self, target, ddr):
        self.target = target
        self.pp, self.cp = target.pixel_parallel, target.channel_parallel
        self.banks = np.zeros((target.bank_count, target.bank_depth, self.cp), np.int64)
        self.ddr = ddr
        self.inits = {}
        self.reads, self.writes = [], []

    def run(self, instructions):
        for instruction in instructions:
            self.reads.append(set())
            self.writes.append(set())
            fields = instruction.complete_fields()
            if instruction.name.endswith("INIT"):
                self.inits[instruction.name, fields.get("id", 0)] = fields
            elif instruction.name != "END":
                getattr(self, instruction.name.lower())(self.inits.get((f"{instruction.name}INIT", 0), {}) | fields)
        return self

    def read(self, bank, line, count):
        lines = [(line + n) % self.target.bank_depth for n in range(count)]
        self.reads[-1].update(("bank", bank, each) for each in lines)
        return self.banks[bank, lines].ravel()

    def write(self, bank, line, values):
        padded = np.append(values, np.zeros(-len(values) % self.cp, int)).reshape(-1, self.cp)
        lines = [(line + n) % self.target.bank_depth for n in range(len(padded))]
        self.writes[-1].update(("bank", bank, each) for each in lines)
        self.banks[bank, lines] = padded

    def load(self, f):
        for p in range(f["length"]):
            first, stop = 0, f["channel"]
            if f["jump_read"] <= f["channel"] <= 64:
                first = max(0, f["pad_start"] - p * f["jump_read"])
                if (q := p - (f["length"] - f["pad_idx"])) >= 0:
                    stop = min(stop, self.cp * math.ceil(stop / self.cp) - f["pad_end"] - q * f["jump_read"])
            address, values = f["ddr_addr"] + p * f["jump_read"], np.zeros(f["channel"], int)
            values[first:stop] = self.ddr[f["reg_id"]][address + first : address + stop]
            self.reads[-1].update(("ddr", f["reg_id"], address + n) for n in range(first, stop))
            self.write(f["bank_id"], f["bank_addr"] + p * f["jump_write"], values)

    def save(self, f):
        for p in range(f["length"]):
            values = self.read(f["bank_id"], f["bank_addr"] + p * f["jump_read"], math.ceil(f["channel"] / self.cp))
            address = f["ddr_addr"] + p * f["jump_write"]
            self.ddr[f["reg_id"]][address : address + f["channel"]] = values[: f["channel"]]
            self.writes[-1].update(("ddr", f["reg_id"], address + n) for n in range(f["channel"]))

    def step(self, first_bank, steps):
        lap, place = divmod(first_bank % self.pp + steps, self.pp)
        return lap, first_bank // self.pp * self.pp + place

    def taps(self, f, y, x, pad):
        values = np.full((f["kernel_h"], f["kernel_w"], f["channel_group"] * self.cp), pad)
        last_row, last_pixel = (f["valid_pixel_parallel"] - 1) * f["stride_h"], (f["length"] - 1) * f["stride_w"]
        for i, j in product(range(f["kernel_h"]), range(f["kernel_w"])):
            row, pixel = y * f["stride_h"] + i, x * f["stride_w"] + j
            if (
                f["pad_top"] <= row <= last_row + f["pad_bottom"]
                and f["pad_left"] <= pixel <= last_pixel + f["pad_right"]
            ):
                steps, offset = divmod(row + f["stride_offset_in"], f["stride_h"])
                lap, bank = self.step(f["bank_id_in"], steps)
                line = f[f"bank_addr_in_{lap}" if lap else "bank_addr_in"] + offset * f["jump_read_endl"]
                values[i, j] = self.read(bank, line + pixel * f["jump_read"], f["channel_group"])
        values[:, :, values.shape[2] - f["channel_offset"] :] = pad
        return values.reshape(-1, values.shape[2])

    def produce(self, f, pixel):
        results = {(y, x): pixel(y, x) for y, x in product(range(f["valid_pixel_parallel"]), range(f["length"]))}
        for (y, x), values in results.items():
            stride = f.get("stride_out", 1)
            steps, offset = divmod(y + f.get("stride_offset_out", 0), stride)
            lap, bank = self.step(f["bank_id_out"], steps)
            line = f["bank_addr_out"] + (lap * stride + offset) * f["jump_write_endl"] + x * f["jump_write"]
            self.write(bank, line, [min(127, max(-128, math.floor(value + Fraction(1, 2)))) for value in values])

    def biased(self, f, sums, lines):
        bias = self.read(self.target.bias_bank, f["bank_addr_bias"], lines)
        return scaled(2 * sums + bias * 2 ** f["shift_bias"], -f["shift_cut"] - 1, f["act_type"])

    def conv(self, f):
        lines = f["kernel_h"] * f["kernel_w"] * f["channel_group"]
        lanes = range(self.target.conv_weight_bank, self.target.alu_weight_bank)
        weights = np.array([self.read(bank, f["bank_addr_weights"], lines) for bank in lanes])
        self.produce(f, lambda y, x: self.biased(f, weights @ self.taps(f, y, x, 0).ravel(), 1))

    def alu(self, f):
        mode, cut, groups = f["exec_mode"], f["shift_cut"], f["channel_group"]

        def pixel(y, x):
            taps = self.taps(f, y, x, -128 if mode == 3 else 0)
            if mode in (2, 3):
                factor = int.from_bytes(bytes([f["multi_factor"]]), signed=True)
                return scaled(taps.max(0) if mode == 3 else taps.sum(0) * factor, cut if cut < 8 else 8 - cut)
            if mode == 7:
                return scaled(2731 * (taps[0] + 3 * 2 ** f["shift_bias"]), -cut, act_type=1)
            lines = (f["bank_addr_weights"] + tap * f["jump_read_weights"] for tap in range(len(taps)))
            sums = (taps * [self.read(self.target.alu_weight_bank, line, groups) for line in lines]).sum(0)
            return self.biased(f, sums, groups) if mode == 0 else scaled(sums, -cut, f["act_type"])

        self.produce(f, pixel)

    def elew(self, f):
        shift = f["shift_write"] if f["shift_write"] < 16 else 16 - f["shift_write"]

        def pixel(y, x):
            quarters = []
            for init in (self.inits["ELEWINIT", number] for number in range(f["num"])):
                lap, bank = self.step(init["bank_id_in"], y * init["jump_bank"])
                line = init["bank_addr_in"] + lap * init["jump_read_endl"] + x * init["jump_read"]
                quarters.append(4 * self.read(bank, line, f["channel_group"]) // 2 ** init["shift_read"])
            if f["elew_type"]:
                return scaled(math.prod(quarters), shift - 4, f["act_type"])
            return scaled(sum(quarters), shift - 2, f["act_type"])

        self.produce(f, pixel)


def scaled(integers, shift, act_type=0):
    activation = {
        0: lambda x: x,
        1: lambda x: max(x, 0),
        3: lambda x: x if x > 0 else x * Fraction(26, 256),
        4: lambda x: min(max(x, 0), 96),
    }[act_type]
    factor = Fraction(2) ** shift
    return [activation(value * factor) for value in integers.tolist()]


def racing_pairs(instructions, target):
    """Every (earlier, later) pair of instructions that conflict and are not ordered, by comparing all pairs."""
    oracle = Oracle(target, {3: np.zeros(4096, int)}).run(instructions)
    before, last, tokens = [], {}, {pair: [] for pair in product(Engine, Engine)}
    for index, instruction in enumerate(instructions):
        engine, others = instruction.engine, set(Engine) - {instruction.engine}
        direct = [tokens[other, engine].pop(0) for other in others if instruction.fields["dpdon"] >> other & 1]
        direct += [last[engine]] if engine in last else []
        before.append(set(direct).union(*(before[each] for each in direct)))
        last[engine] = index
        for other in others:
            tokens[engine, other] += [index] * (instruction.fields["dpdby"] >> other & 1)
    reads, writes = oracle.reads, oracle.writes
    return {
        (a, b)
        for b in range(len(instructions))
        for a in set(range(b)) - before[b]
        if writes[a] & (reads[b] | writes[b]) or reads[a] & writes[b]
    }
