"""Damaged operators give a result or a stated error, never a traceback."""

import contextlib
import copy
import os
import random

from tests.vitis.files import imported, saved
from tests.vitis.graphs import EVERY_OPERATOR, TARGET, placeholder_code, random_inputs
from tests.vitis.test_dpu_operators import CASES
from vaikit import codegen, vitis, xmodel
from vaikit.compiler.passes import rewrite
from vaikit.compiler.rebuild import recover
from vaikit.data import synthetic_samples
from vaikit.errors import VaikitError
from vaikit.ir.interface import interface_of
from vaikit.partition import partition
from vaikit.quantize import quantize
from vaikit.reference import execute
from vaikit.vitis.to_dpu import READERS
from vaikit.xmodel.assemble import assemble

SEEDS = range(int(os.environ.get("VAIKIT_FUZZ_SEEDS", 150)))
NUMBERS = [0, 1, -1, 2, 3, 17, -200, 2**31 - 1]
OTHER_VALUES = ["", "MAX", 0.5, float("nan"), True, b"\1", [1], [0.5, 2.0], [1] * 9]


def changed(value, chance):
    if isinstance(value, list) and value and isinstance(value[0], int | float) and chance.random() < 0.8:
        place = chance.randrange(len(value))
        return [type(old)(chance.choice(NUMBERS)) if index == place else old for index, old in enumerate(value)]
    return chance.choice(NUMBERS + OTHER_VALUES)


def damaged(file, chance):
    file = copy.deepcopy(file)
    op = chance.choice([op for op in file.ops for _ in range(1 + 2 * len(op.arguments))])
    owner = chance.choice([op, op, op.output])
    name = chance.choice([*owner.attributes] or ["axis"])
    match chance.randrange(8):
        case 0:
            owner.attributes.pop(name, None)
        case 1:
            op.output.shape = tuple(
                chance.choice([size] * 3 + [abs(chance.choice(NUMBERS))]) for size in op.output.shape
            )
        case 2:
            op.output.shape = chance.choice([op.output.shape[1:], (*op.output.shape, 1)])
        case 3:
            op.type = chance.choice([*READERS, "upload", "fix", "data", "matmul"]) + chance.choice(["", "-fix"])
        case 4:
            op.arguments[chance.choice([*op.arguments, "input"])] = [
                other.name for other in chance.sample(file.ops, chance.randrange(3))
            ]
        case _:
            owner.attributes |= xmodel.infer_attributes(**{name: changed(owner.get(name), chance)})
    return file


def test_damaged_compiled_files():
    files = [assemble("net", [(graph, placeholder_code(graph))], TARGET)[0] for graph in EVERY_OPERATOR]
    files += [file for file, _ in CASES.values()]
    survivors = 0
    for seed in SEEDS:
        chance = random.Random(seed)
        with contextlib.suppress(VaikitError):
            file = xmodel.read_xmodel(xmodel.write_xmodel(damaged(chance.choice(files), chance)))
            for graph in recover(file, TARGET, {}).graphs.values():
                execute(graph, random_inputs(graph))
                codegen.generate(graph, TARGET)
            survivors += 1
    assert 0 < survivors < len(SEEDS)


def test_damaged_quantized_files(tmp_path):
    files = [vitis.export_quantized("net", [graph]).graph for graph in EVERY_OPERATOR]
    survivors = 0
    for seed in SEEDS:
        chance = random.Random(seed)
        with contextlib.suppress(VaikitError):
            model = imported(saved(damaged(chance.choice(files), chance), tmp_path))
            rewrite(model, TARGET)
            partition(model, TARGET)
            quantize(model, synthetic_samples(interface_of(model)))
            survivors += 1
    assert 0 < survivors < len(SEEDS)
