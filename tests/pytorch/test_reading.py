"""Live modules and .pt2 files, against PyTorch itself."""

import zipfile

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import vaikit
from vaikit.cli import main
from vaikit.errors import ModelError
from vaikit.frontends import ReadOptions, read_model
from vaikit.frontends.pytorch import reader
from vaikit.ir.interface import interface_of
from vaikit.ir.metadata import layers_of


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        nn.init.normal_(self.norm.running_mean, std=0.1)

    def forward(self, x):
        return x + self.norm(self.conv(x)).relu()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), Block(), nn.AdaptiveAvgPool2d(1))
        self.dropout, self.head = nn.Dropout(), nn.Linear(8, 4)

    def forward(self, image):
        return self.head(self.dropout(self.features(image).view(image.size(0), -1)))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def images(count):
    return torch.randn(count, 3, 17, 17, generator=torch.Generator().manual_seed(count))


def test_a_module_in_training_mode_compiles_from_its_loader_and_is_left_as_it_was(tmp_path):
    module = Classifier()
    module.head.eval()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images(8), torch.arange(8) % 4), batch_size=4)
    deployment = vaikit.compile(module, "ZCU104", calib=loader, output=tmp_path / "out")

    assert module.training and module.dropout.training and not module.head.training
    assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())
    assert [(port["name"], port["shape"]) for port in deployment.report["inputs"]] == [("image", [1, 3, 17, 17])]
    assert [part["device"] for part in deployment.report["subgraphs"]].count("DPU") == 1
    expected = module.eval()(images(3)).detach().numpy()
    np.testing.assert_allclose(vaikit.load(tmp_path / "out", "float").run(images(3).numpy())["output"], expected, 1e-4)
    np.testing.assert_allclose(deployment.run(images(3).numpy())["output"], expected, atol=0.05)


def test_a_generator_loses_no_batch(tmp_path):
    batches = [images(2).numpy() * 50, images(3).numpy()]
    folders = [tmp_path / "list", tmp_path / "generator"]
    for folder, calib in zip(folders, (batches, iter(batches)), strict=True):
        vaikit.compile(nn.Sequential(Classifier().features[0]), "ZCU104", calib=calib, output=folder)
    first, second = (vaikit.load(folder).run(batches[0])["output"] for folder in folders)
    np.testing.assert_array_equal(first, second)


def test_layers_are_named_by_their_paths_and_can_be_cut_at():
    model, _ = read_model(Classifier().half(), ReadOptions({"": (1, 3, 17, 17)}, outputs=("features.2.norm",)))
    layers = {node.op_type: layers_of(node) for node in model.graph}
    assert layers["Conv"] == ("features.2.conv",) and layers["BatchNormalization"] == ("features.2.norm",)
    assert [port.shape for port in interface_of(model).outputs] == [(1, 8, 8, 8)]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)

    def forward(self, ids, scale=2.0, mask=None, labels=None):
        assert labels is None
        states = self.embedding(ids) * scale * mask[..., None]
        return {"states": states, "cache": object(), "loss": None, "pooled": (states.sum(1), states.amax(1))}


TOKENS = {"ids": torch.arange(6).reshape(2, 3), "mask": torch.ones(2, 3, dtype=torch.int64), "labels": torch.ones(2)}


@pytest.mark.parametrize("options", [ReadOptions(example=[TOKENS]), ReadOptions({"ids": (1, 3), "mask": (1, 3)})])
def test_inputs_and_outputs_go_by_their_names(options):
    interface = interface_of(read_model(Tagger(), options)[0])
    assert [(port.name, port.dtype) for port in interface.inputs] == [("ids", "int64"), ("mask", "int64")]
    assert [port.name for port in interface.outputs] == ["states", "pooled_0", "pooled_1"]
    assert interface.independent_samples


def test_data_may_give_one_sample_at_a_time():
    samples = torch.utils.data.TensorDataset(torch.randn(4, 1, 5, 5))
    model, _ = read_model(nn.Conv2d(1, 2, 3), ReadOptions(example=samples))
    assert interface_of(model).inputs[0].shape == (1, 1, 5, 5)


@pytest.mark.parametrize(
    ("function", "independent"),
    [
        (lambda x: x - x.mean(0), False),
        (lambda x: x / x.shape[0], False),
        (lambda x: x * [0, 1, 5][len(x)], False),
        (lambda x: x.view(1, 2, 2) * 2, True),
    ],
)
def test_it_is_known_whether_samples_mix(function, independent):
    model, _ = read_model(Calling(function), ReadOptions({"x": (1, 4)}))
    assert interface_of(model).independent_samples == independent


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return x + self.total.add_(1)


@pytest.mark.parametrize(
    ("module", "shapes", "message"),
    [
        (Classifier(), {}, r"does not record the shape of its input 'image'.*shape=\{'image'"),
        (Classifier(), {"imag": (1, 3, 17, 17)}, "'imag', which is no parameter.*image"),
        (Classifier(), {"": (1, 17, 17, 3)}, r"fails on image float32\[1, 17, 17, 3\]: RuntimeError.*channels"),
        (Calling(lambda x: x if x.sum() > 0 else -x), {"": (1, 4)}, "cannot trace this module.*branch"),
        (Calling(lambda x: x + torch.rand_like(x)), {"": (1, 4)}, "does not agree with PyTorch.*random"),
        (Calling(lambda x: None), {"": (1, 4)}, "returns no tensor"),
    ],
)
def test_a_refusal_names_its_cause(module, shapes, message):
    with pytest.raises(ModelError, match=message):
        read_model(module, ReadOptions(shapes))


def test_a_state_is_refused_and_left_as_it_was():
    module = Counting()
    with pytest.raises(ModelError, match="changes its buffer 'total'"):
        read_model(module, ReadOptions({"": (1, 4)}))
    assert not module.total.any()
    with pytest.raises(ModelError, match="changes its buffer 'total'"):
        read_model(torch.export.export(module, (torch.ones(1, 4),)))


def test_a_wrong_export_is_refused(monkeypatch):
    def spoil(model, root):
        next(node for node in model.graph if node.op_type == "Tanh").op_type = "Sigmoid"

    monkeypatch.setattr(reader, "_name_after_modules", spoil)
    with pytest.raises(ModelError, match=r"does not agree with PyTorch.*differs by"):
        read_model(nn.Tanh(), ReadOptions({"": (1, 4)}))


def test_a_file_is_loaded_only_with_trust(tmp_path, monkeypatch):
    module, path = Classifier().eval(), tmp_path / "net.pt2"
    program = torch.export.export(module, (torch.zeros(2, 3, 17, 17),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, path)
    np.save(tmp_path / "data.npy", images(8).numpy())
    command = ["compile", str(path), "--arch", "ZCU104", "--calib", f"{tmp_path}/data.npy", "-o", f"{tmp_path}/out"]
    with monkeypatch.context() as patched:
        patched.setattr(torch.export, "load", lambda *_: pytest.fail("it was loaded"))
        refused = CliRunner().invoke(main, command)
    assert refused.exit_code and "--trust" in refused.output

    result = CliRunner().invoke(main, [*command, "--trust"])
    assert result.exit_code == 0, result.output
    found = vaikit.load(tmp_path / "out", "float").run({"image": images(3).numpy()})["output"]
    np.testing.assert_allclose(found, module(images(3)).detach().numpy(), 1e-4)
    assert "features.2.conv" in (tmp_path / "out" / "partition.json").read_text()


def test_a_damaged_file_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
        archive.writestr("net/archive_format", "pt2")
    with pytest.raises(ModelError, match=r"cannot load .*net\.pt2"):
        read_model(tmp_path / "net.pt2", ReadOptions(trust=True))


def run_in_float(source, x, folder):
    vaikit.compile(source, "ZCU104", calib=x, output=folder / "out", allow_cpu_only=True)
    return vaikit.load(folder / "out", "float").run(x.numpy())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_exported", [False, True])
def test_a_module_may_return_its_input_or_one_tensor_twice(tmp_path, is_exported):
    module, x = Calling(lambda x: (x, *[x + 1] * 2, x)), torch.randn(1, 8)
    found = run_in_float(torch.export.export(module, (x,)) if is_exported else module, x, tmp_path)
    assert list(found) == [f"output_{index}" for index in range(4)]
    np.testing.assert_array_equal(list(found.values()), torch.stack(module(x)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("function", "dtype"), [(torch.fft.rfft, torch.float32), (torch.abs, torch.complex64)])
def test_complex_ports_keep_their_type(tmp_path, function, dtype):
    x = torch.randn(2, 8, dtype=dtype)
    found = run_in_float(Calling(function), x, tmp_path)["output"]
    np.testing.assert_allclose(found, function(x).numpy(), atol=1e-5, strict=True)


def test_a_module_may_round_to_half_precision():
    model, _ = read_model(Calling(lambda x: (x * 3).bfloat16().float()), ReadOptions({"x": (1, 8)}))
    assert interface_of(model).outputs[0].shape == (1, 8)
