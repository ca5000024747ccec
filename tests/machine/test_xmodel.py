import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from tests.machine.programs import copy_program, make, make_graph, make_program
from vaikit.errors import ModelError
from vaikit.xmodel import (
    Attribute,
    AttrType,
    DdrRegion,
    RegionKind,
    dpu_subgraphs,
    infer_attributes,
    read_xmodel,
    runtime_problems,
    write_xmodel,
)

PROGRAM = make_program(copy_program())
FIELD_99 = b"\x98\x06\x07"


@pytest.fixture
def graph():
    return make_graph(PROGRAM)


def example(type_name, empty):
    item, _, container = type_name.rpartition("_")
    if container == "LIST":
        return [] if empty else [example(item, False), example(item, True)]
    if container == "MAP":
        return {} if empty else {"a": example(item, False), "b": example(item, True)}
    scalars = {
        "BOOL": True,
        "STRING": "é",
        "BYTES": b"\0\xff",
        "FLOAT": 0.5,
        "DOUBLE": 0.1,
        "UINT64": 2**63,
        "INT32": -3,
    }
    value = scalars.get(type_name, 7)
    return type(value)() if empty else value


@pytest.mark.parametrize("empty", [False, True])
def test_every_attribute_type_survives(graph, empty):
    kinds = set(AttrType) - {AttrType.UNKNOWN}
    graph.attributes = {kind.name: Attribute(kind, example(kind.name, empty)) for kind in kinds}
    assert read_xmodel(write_xmodel(graph)) == graph


def test_unknown_fields_and_types_survive(graph):
    for element in (graph, graph.root, graph.ops[0], graph.ops[0].output):
        element.other_fields = FIELD_99
        element.attributes["new"] = Attribute(AttrType.UNKNOWN, FIELD_99)
    assert read_xmodel(write_xmodel(graph)) == graph


def test_bytes_do_not_depend_on_attribute_order(graph):
    data = write_xmodel(graph)
    dpu = graph.root.children[1]
    dpu.attributes = dict(reversed(dpu.attributes.items()))
    assert write_xmodel(graph) == data


def test_inferred_types():
    found = infer_attributes(a=True, b=np.int64(1), c=(1, 2), d={"k": b""}, e=[0.5])
    assert [each.type.name for each in found.values()] == ["BOOL", "INT32", "INT32_LIST", "BYTES_MAP", "FLOAT_LIST"]
    with pytest.raises(TypeError, match="cannot be inferred"):
        infer_attributes(a=[])


def test_a_value_too_large_for_its_type_is_refused(graph):
    graph.attributes = infer_attributes(size=2**31)
    with pytest.raises(ModelError, match="'size' cannot be written as INT32"):
        write_xmodel(graph)


def test_a_program_is_read_back(graph, tmp_path):
    (tmp_path / "net.xmodel").write_bytes(write_xmodel(graph))
    assert dpu_subgraphs(read_xmodel(tmp_path / "net.xmodel")) == [PROGRAM]
    assert runtime_problems(graph) == []


@pytest.mark.skipif(not shutil.which("xir"), reason="AMD's reader (libxir-utils) is not installed")
def test_amds_reader_accepts_what_we_write(graph, tmp_path):
    (tmp_path / "net.xmodel").write_bytes(write_xmodel(graph))
    listing = subprocess.run(["xir", "subgraph", tmp_path / "net.xmodel"], capture_output=True, text=True, check=True)
    assert "0x101000056010407" in listing.stdout


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "not an xmodel"),
        (b"\x08\x08\x12\x04onnx", "no XIR operators"),
        (write_xmodel(make_graph(PROGRAM))[:-20], "truncated"),
    ],
    ids=["empty", "pointer", "hdf5", "onnx", "truncated"],
)
def test_foreign_data_is_refused(data, message):
    with pytest.raises(ModelError, match=message):
        read_xmodel(data)


def test_missing_files_and_dangling_names_are_refused(graph, tmp_path):
    with pytest.raises(ModelError, match="Cannot read"):
        read_xmodel(tmp_path / "none.xmodel")
    del graph.ops[0]
    with pytest.raises(ModelError, match="missing operator 'x'"):
        read_xmodel(write_xmodel(graph))


def assert_problem(graph, text):
    found = runtime_problems(graph)
    assert any(text in problem for problem in found), found


@pytest.mark.parametrize("name", sorted(make_graph(PROGRAM).root.children[1].attributes))
def test_every_subgraph_attribute_is_required_with_its_type(graph, name):
    attributes = graph.root.children[1].attributes
    attributes[name] = Attribute(AttrType.INT64, 1)
    assert_problem(graph, f"attribute {name} of subgraph 'dpu' is INT64")
    del attributes[name]
    assert runtime_problems(graph)


@pytest.mark.parametrize(
    ("op", "attributes", "text"),
    [
        (2, {"location": None}, "lacks the attribute location"),
        (2, {"location": 0}, "location 1"),
        (2, {"stride": [128, 2]}, "not dense"),
        (2, {"ddr_addr": 1}, "does not fit"),
        (2, {"reg_id": 1}, "shared between runners"),
        (1, {"reg_id": 6}, "not a declared data region"),
        (0, {"fix_point": None}, "lacks the attribute fix_point"),
    ],
)
def test_tensor_checks(graph, op, attributes, text):
    for name, value in attributes.items():
        del graph.ops[op].output.attributes[name]
        graph.ops[op].output.attributes |= {} if value is None else infer_attributes(**{name: value})
    assert_problem(graph, text)


SLOW_CODE = [make("CONVINIT", kernel_h=16, kernel_w=16), *[make("CONV", length=1024, channel_group=8)] * 1500]


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"regions": PROGRAM.regions | {1: DdrRegion(RegionKind.WORKSPACE, 0)}}, "size 0"),
        ({"regions": PROGRAM.regions | {4: DdrRegion(RegionKind.INTERFACE, 8)}}, "holds no input or output"),
        ({"regions": PROGRAM.regions | {0: DdrRegion(RegionKind.CONST, 8, b"1")}}, "8 bytes but holds 1"),
        ({"outputs": (replace(PROGRAM.outputs[0], name="x_out"),)}, "by substring"),
        ({"code": make_program(SLOW_CODE).code}, "times out"),
    ],
)
def test_program_checks(changes, text):
    assert_problem(make_graph(replace(PROGRAM, **changes)), text)


def test_a_call_times_out_by_the_boards_own_clock():
    graph = make_graph(replace(PROGRAM, code=make_program(SLOW_CODE[:1200]).code))
    assert not runtime_problems(graph, clock_mhz=300)
    assert "about 13 seconds" in runtime_problems(graph, clock_mhz=200)[0]


def test_axis_0_must_be_1(graph):
    graph.ops[3].output.shape = (2, 32)
    assert_problem(graph, "overwrites axis 0")


def test_an_input_feeds_only_its_upload(graph):
    graph.ops[2].arguments["input"].append("x")
    assert_problem(graph, "exactly one upload")


def test_structure_checks(graph):
    assert_problem(replace(graph, root=None), "has not been compiled")
    assert_problem(replace(graph, ops=graph.ops[::-1]), "comes before one that feeds it")
    graph.root.children[0].op_names.append("work")
    assert_problem(graph, "'work' is in 2 leaf subgraphs")
    graph.ops[0].arguments = {"input": ["y"]}
    assert_problem(graph, "cycle")
