import json
from importlib.resources import files

import pytest

from vaikit.arch import BOARDS, Target, resolve_target
from vaikit.errors import TargetError

STOCK, OLDER = 0x101000056010407, 0x101000016010407
CORE = {"DPU Arch": "DPUCZDX8G_ISA1_B4096", "DPU Frequency (MHz)": 281, "fingerprint": hex(OLDER)}


def query(*kernels):
    return json.dumps({"DPU IP Spec": {"DPU Core Count": len(kernels)}, "kernels": kernels}, indent=4)


@pytest.mark.parametrize(
    ("spec", "fingerprint"),
    [
        ("ZCU104", STOCK),
        (" zcu102 ", STOCK),
        ("kv260:3.5", STOCK),
        ("KV260:PYNQ", OLDER),
        ("KV260:smartcam", 0x101000016010406),
        ("Ultra96-V2", 0x101000016010404),
        ("ZUBoard_1CG", 0x101000016010201),
        ("DPUCZDX8G_ISA1_B4096", STOCK),
        ("dpuczdx8g_isa1_b512", 0x101000056010200),
        ("DPUCZDX8G_ISA1_B2304_0101000016010405", 0x101000016010405),
        ("0X101000016010407", OLDER),
        ("0101000016010407", OLDER),
        (str(STOCK), STOCK),
        (STOCK, STOCK),
        (Target.from_fingerprint(OLDER), OLDER),
    ],
)
def test_names(spec, fingerprint):
    assert resolve_target(spec).fingerprint == fingerprint


def test_a_stock_board():
    target = resolve_target("ZCU102")
    assert (target.board, target.cores, target.clock_mhz) == ("ZCU102", 3, 281)
    assert (target.name, target.size, target.fingerprint_hex) == ("DPUCZDX8G_ISA1_B4096", "B4096", "0x101000056010407")
    assert (target.pixel_parallel, target.channel_parallel, target.alu_parallel) == (8, 16, 4)
    assert (target.conv_weight_bank, target.alu_weight_bank, target.bias_bank) == (16, 32, 33)
    assert target.conv_leaky_relu and target.channel_augmentation and not target.alu_leaky_relu


def test_custom_builds():
    target = resolve_target(0x101000907010407)
    assert (target.image_groups, target.conv_weight_bank, target.conv_leaky_relu) == (3, 24, False)
    assert (target.max_conv_stride_out, target.max_alu_stride_out) == (4, 2)
    assert resolve_target(0x101000002010208).name == "DPUCZDX8G_ISA1_B128_0101000002010208"


@pytest.mark.parametrize("board", BOARDS, ids=lambda board: board.spec)
def test_every_board_resolves_and_has_its_file(board):
    assert resolve_target(board.spec) == board.target
    assert resolve_target(board.target.name).fingerprint == board.fingerprint
    folder = str(files("vaikit.arch") / board.name)
    assert resolve_target(folder).fingerprint == resolve_target(board.name).fingerprint


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        '{\r\n  "fingerprint": "0X101000016010407"\r\n}\r\n',
        '{"target": "DPUCZDX8G_ISA1_B4096", "Fingerprint": "0x101000016010407"}',
        '{"target": "DPUCZDX8G_ISA1_B4096_0101000016010407"}',
        "0x101000016010407\n",
        f"root@kv260:~# xdputil query\n{query(CORE)}\nroot@kv260:~# ",
    ],
)
def test_files(tmp_path, text, encoding):
    path = tmp_path / "my arch é.json"
    path.write_bytes(text.encode(encoding))
    assert resolve_target(path).fingerprint == resolve_target(str(path)).fingerprint == OLDER


def test_a_query_gives_cores_and_clock(tmp_path):
    (tmp_path / "query").write_text(query(CORE, CORE, {"name": "SFM Core 0", "fingerprint": "0x0"}))
    target = resolve_target(tmp_path / "query")
    assert (target.cores, target.clock_mhz) == (2, 281)


def test_a_folder_does_not_hide_a_board(tmp_path, monkeypatch):
    (tmp_path / "ZCU104").mkdir()
    monkeypatch.chdir(tmp_path)
    assert resolve_target("ZCU104").board == "ZCU104"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("0x1000020F6014407", "ISA0"),
        ("DPUCZDX8G_ISA0_B4096_MAX_BG2", "ISA0"),
        ("0x603000b16013831", "Versal"),
        ("DPUCVDX8G_ISA3_C32B6", "Versal"),
        ("vck190", "Versal"),
        ("ZCU140", "Did you mean ZCU104"),
        ("KR260:3.0", "Choose KR260:pynq"),
        ("0x10100005601040", "15 hex digits"),
        ("0x10100005601040f", "size code 15"),
        ("DPUCZDX8G_ISA1_B512_0101000016010405", "contradicts"),
        ("missing/arch.json", "Cannot read"),
        ("", "Unknown target"),
        ("~\0", "Unknown target"),
    ],
)
def test_refused_names(spec, message):
    with pytest.raises(TargetError, match=message):
        resolve_target(spec)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ('{"fingerprint": "0x1010', "not valid JSON"),
        ("{}", "neither"),
        ('{"target": "dpuv2", "dcf": "zcu104.dcf"}', "ISA0"),
        ('{"target": "DPUCZDX8G_ISA1_B512", "fingerprint": "0x101000016010407"}', "Remove the wrong one"),
        ('{"fingerprint": "0x101000016010407", "fingerprint": "0x101000056010407"}', "twice"),
        ('{"fingerprint": "0x101000016010407"}\n{"fingerprint": "0x101000056010407"}', "more than one"),
        (query(), "lists no DPU"),
        (query(CORE, {"fingerprint": hex(STOCK)}), "different DPUs"),
        ('{"a":' * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_refused_files(tmp_path, text, message):
    (tmp_path / "arch.json").write_text(text)
    with pytest.raises(TargetError, match=f"arch.json: .*{message}"):
        resolve_target(tmp_path / "arch.json")


def test_rates_that_a_probe_did_not_measure_stay_those_of_its_board(tmp_path):
    """With no onnxruntime on a ZUBoard, the probe times no operator, and the board still has only two cores."""
    board = resolve_target("ZUBoard")
    found = {"format": 1, "fingerprint": board.fingerprint_hex, "board": board.board, "host_costs": {"call_ms": 0.5}}
    (tmp_path / "board.json").write_text(json.dumps(found))
    host = resolve_target(tmp_path).costs.host
    assert (host.call_ms, host.conv_mac_ns) == (0.5, 0.3)
