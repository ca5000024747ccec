"""Hand-made and random DPU programs, and the smallest xmodel around one."""

import numpy as np

from vaikit.arch import Target
from vaikit.isa import ENCODINGS, Engine, Instruction, encode
from vaikit.xmodel import (
    Attribute,
    AttrType,
    DdrRegion,
    DdrTensor,
    DpuProgram,
    Graph,
    Op,
    RegionKind,
    XirSubgraph,
    XirTensor,
    infer_attributes,
    program_attributes,
)

B512 = Target.from_fingerprint(0x101000016010200)
B1600 = Target.from_fingerprint(0x101000016010404)
B4096 = Target.from_fingerprint(0x101000056010407)


def make(name, waits=(), posts=(), **fields):
    own = 1 << ENCODINGS[name].engine
    masks = {"dpdon": own + sum(1 << engine for engine in waits), "dpdby": own + sum(1 << engine for engine in posts)}
    return Instruction(name, masks | fields)


def make_program(instructions, target=B4096, input_size=64, output_size=64):
    """DdrRegion 0 holds constants, 1 the workspace, 2 the input "x" and 3 the output "y"."""
    regions = {
        0: DdrRegion(RegionKind.CONST, 64, bytes(range(64))),
        1: DdrRegion(RegionKind.WORKSPACE, 64),
        2: DdrRegion(RegionKind.INTERFACE, input_size),
        3: DdrRegion(RegionKind.INTERFACE, output_size),
    }
    ports = (DdrTensor("x", (1, input_size), 0, 2, 0),), (DdrTensor("y", (1, output_size), 0, 3, 0),)
    return DpuProgram("dpu", target.fingerprint, encode(instructions), regions, *ports)


def make_graph(program):
    def op(name, kind, port, sources=(), stored=False, **attributes):
        place = {"reg_id": port.region, "ddr_addr": port.address, "location": 1, "stride": [port.size, 1]}
        tensor = XirTensor(name, port.shape, attributes=infer_attributes(fix_point=0, **(place if stored else {})))
        arguments = {"input": list(sources)} if sources else {}
        return Op(name, kind, tensor, arguments, attributes=infer_attributes(**attributes))

    (x,), (y,) = program.inputs, program.outputs
    ops = [
        op(x.name, "data-fix", x, shape=x.shape, data_type="XINT8"),
        op("upload", "upload", x, [x.name], stored=True),
        op("work", "opaque", y, ["upload"], stored=True, shape=y.shape, data_type="XINT8"),
        op(y.name, "download", y, ["work"]),
    ]
    attributes = program_attributes(program) | infer_attributes(
        workload=Attribute(AttrType.UINT64, 0), children_topological_sort=["layer"]
    )
    children = [
        XirSubgraph("user", [x.name], attributes=infer_attributes(device="USER")),
        XirSubgraph(program.name, children=[XirSubgraph("layer", ["upload", "work", y.name])], attributes=attributes),
    ]
    return Graph("net", ops, XirSubgraph("root", children=children))


def copy_program():
    """Sound code that copies 64 bytes from x to y."""
    return [
        make("LOAD", posts=[Engine.MISC], reg_id=2, channel=64),
        make("ELEWINIT", jump_read=1),
        make("ELEW", waits=[Engine.LOAD], posts=[Engine.SAVE], bank_id_out=8, length=4),
        make("SAVE", waits=[Engine.MISC], bank_id=8, reg_id=3, channel=64),
        make("END"),
    ]


class RandomCode:
    """Instructions within the DPU's limits but otherwise arbitrary, crowded round the banks' wrapping point."""

    DDR_BYTES = 4096

    def __init__(self, seed, target):
        self.rng = np.random.default_rng(seed)
        self.target = target

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *choices):
        return choices[self.between(0, len(choices) - 1)]

    def line(self):
        return self.between(-60, 60) % self.target.bank_depth

    def image_bank(self):
        return self.between(0, self.target.conv_weight_bank - 1)

    def any(self):
        return self.pick(self.load, self.load, self.save, self.conv, self.alu, self.elew)()

    def _transfer(self):
        channel = self.between(1, 40)
        fields = {"channel": channel, "length": self.between(1, 9), "ddr_addr": self.between(0, 600)}
        return fields | {"bank_addr": self.line(), "reg_id": 3}, channel, -(-channel // self.target.channel_parallel)

    def load(self):
        fields, channel, lines = self._transfer()
        jump, room = self.between(1, channel + 5), lines * self.target.channel_parallel - 1
        if self.pick(False, True):
            fields["pad_idx"] = self.between(1, min(3, room // jump + 1))
            fields["pad_end"] = self.between(0, min(31, room - (fields["pad_idx"] - 1) * jump))
            fields["pad_start"] = self.between(0, min(31, channel - 1))
        bank = self.between(0, self.target.bank_count - 1)
        return [make("LOAD", bank_id=bank, jump_read=jump, jump_write=lines + self.between(0, 2), **fields)]

    def save(self):
        fields, channel, lines = self._transfer()
        jumps = {"jump_read": self.between(1, lines + 2), "jump_write": channel + self.pick(0, 7)}
        return [make("SAVE", bank_id=self.image_bank(), **jumps, **fields)]

    def _windowed(self, name, rows, lines_out, kernel=5, stride=3, **fields):
        for axis, before, after in (("h", "pad_top", "pad_bottom"), ("w", "pad_left", "pad_right")):
            size = fields[f"kernel_{axis}"] = self.between(1, kernel)
            fields[f"stride_{axis}"] = self.between(1, stride)
            fields[before], fields[after] = self.between(0, size - 1), self.between(0, size)
        length, stride_out = self.between(1, 6), self.between(1, 4)
        jump_write = lines_out + self.between(0, 2)
        fields |= {name: self.line() for name in ENCODINGS["CONV"].fields if name.startswith("bank_addr")}
        fields |= {
            "valid_pixel_parallel": self.between(1, rows),
            "length": length,
            "bank_id_in": self.image_bank(),
            "bank_id_out": self.image_bank(),
            "stride_offset_in": self.between(0, fields["stride_h"] - 1),
            "stride_out": stride_out,
            "stride_offset_out": self.between(0, stride_out - 1),
            "channel_offset": self.pick(0, self.between(0, self.target.channel_parallel - 1)),
            "jump_read": self.between(1, 5),
            "jump_read_endl": self.between(1, 40),
            "jump_write": jump_write,
            "jump_write_endl": length * jump_write + self.between(0, 3),
        }
        return [
            make(kind, **{field: value for field, value in fields.items() if field in ENCODINGS[kind].fields})
            for kind in (f"{name}INIT", name)
        ]

    def conv(self):
        shifts = {"shift_cut": self.between(7, 12), "shift_bias": self.between(0, 12)}
        fields = {"channel_group": self.between(1, 3), "act_type": self.pick(0, 1, 3, 4)}
        return self._windowed("CONV", self.target.pixel_parallel, 1, **shifts, **fields)

    def alu(self):
        mode, groups = self.pick(0, 2, 3, 6, 7), self.between(1, 3)
        cuts = {2: (14, 20), 3: (0, 11), 7: (8, 14)}.get(mode, (6, 10))
        fields = {
            "exec_mode": mode,
            "channel_group": groups,
            "shift_cut": self.between(*cuts),
            "shift_bias": self.between(0, 8),
            "act_type": self.pick(0, 1, 4),
            "multi_factor": self.between(0, 255),
            "jump_read_weights": self.between(0, 4),
        }
        limits = {"kernel": 1, "stride": 1} if mode == 7 else {}
        return self._windowed("ALU", self.target.alu_parallel, groups, **limits, **fields)

    def elew(self):
        product, groups = self.between(0, 1), self.between(1, 3)
        count, rows = 2 if product else self.between(1, 4), self.between(1, self.target.alu_parallel)
        inits = [
            make(
                "ELEWINIT",
                id=number,
                bank_id_in=self.image_bank(),
                bank_addr_in=self.line(),
                jump_bank=self.between(1, self.target.pixel_parallel // rows),
                jump_read=self.between(0, 4),
                jump_read_endl=self.between(1, 40),
                shift_read=self.between(0, 4),
            )
            for number in range(count)
        ]
        elew = make(
            "ELEW",
            num=count,
            elew_type=product,
            act_type=self.between(0, 1),
            valid_pixel_parallel=rows,
            length=self.between(1, 6),
            channel_group=groups,
            bank_id_out=self.image_bank(),
            bank_addr_out=self.line(),
            jump_write=groups + self.between(0, 2),
            jump_write_endl=self.between(1, 40),
            shift_write=self.pick(0, 1, 16, 17, 18, 21),
        )
        return [*inits, elew]

    def framed(self, instructions):
        """A program that fills the banks and some DDR from x, runs the instructions, and saves all of that as y."""
        target = self.target
        whole = {"length": 16, "channel": 128 * target.channel_parallel}
        bank_bytes = whole["length"] * whole["channel"]
        code = []
        for bank in range(target.bank_count):
            jumps = {"jump_read": whole["channel"], "jump_write": 128}
            code.append(make("LOAD", bank_id=bank, reg_id=2, ddr_addr=bank * bank_bytes, **whole, **jumps))
        code += [make("SAVE", reg_id=3, channel=self.DDR_BYTES), *instructions]
        for bank in range(target.conv_weight_bank):
            jumps, address = {"jump_read": 128, "jump_write": whole["channel"]}, self.DDR_BYTES + bank * bank_bytes
            code.append(make("SAVE", bank_id=bank, reg_id=3, ddr_addr=address, **whole, **jumps))
        sizes = target.bank_count * bank_bytes, self.DDR_BYTES + target.conv_weight_bank * bank_bytes
        return [*code, make("END")], *sizes
