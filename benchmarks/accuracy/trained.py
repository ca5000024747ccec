"""Measures trained models on labelled photographs, with default flags: `python -m benchmarks.accuracy.trained`."""

import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import vaikit
from benchmarks.accuracy.cases import quantize_with_quark
from vaikit.compiler.options import named_or_given_preprocessing
from vaikit.data import open_samples
from vaikit.data.annotations import with_boxes
from vaikit.deployment import verify
from vaikit.evaluate.comparison import ModelComparison
from vaikit.frontends import read_model
from vaikit.ir.interface import interface_of
from vaikit.records import Metric
from vaikit.reference import FloatExecutor
from vaikit.runtime.sessions import open_session

_CALIBRATION_PICTURES = 32
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


class _OnOnnxruntime(FloatExecutor):
    """It runs Quark's file as written, in the place of the model that it was made from."""

    def __init__(self, model: Any, path: Path) -> None:
        super().__init__(model)
        self._session = open_session(path.read_bytes(), optimize=False)

    def run_many(self, samples: Sequence[Any], observe: Any = None) -> dict[str, Any]:
        names = [value.name for value in self.graph.outputs]
        results = zip(*(self._session.run(names, dict(feeds)) for feeds in samples), strict=True)
        return dict(zip(names, map(np.stack, results), strict=True))


def _copied(files: Iterable[Path], folder: Path) -> Path:
    folder.mkdir(parents=True)
    for file in files:
        shutil.copy(file, folder)
    return folder


def _compiled(model: Path, folder: Path, **options: Any) -> Path:
    started = time.process_time()
    deployment = vaikit.compile(model, "ZCU104", output=folder / "deployment", **options)
    programs = [part for part in deployment.report["subgraphs"] if part["device"] == "DPU"]
    print(
        f"{len(programs)} DPU subgraphs, {deployment.report['estimated_dpu_cycles'] / 1e6:.2f} M cycles, "
        f"compiled in {time.process_time() - started:.0f} processor seconds",
        flush=True,
    )
    return deployment.folder


def _print(quantizer: str, metrics: Iterable[Metric]) -> None:
    for metric in metrics:
        exact = "" if metric.float_value is None else f"float {100 * metric.float_value:.1f}, "
        print(f"{metric.name}, {metric.samples} pictures: {exact}{quantizer} {100 * metric.int8_value:.1f}", flush=True)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("images", type=_FOLDER)
@click.argument("labels", type=_FOLDER)
@click.option("--quantizer", "quantizers", multiple=True, default=["vaikit"], type=click.Choice(["vaikit", "quark"]))
@click.option("--approximate", is_flag=True)
@click.option("--preprocess", default="unit", type=click.Choice(["unit", "yolox"]))
def detector(
    model: Path, images: Path, labels: Path, quantizers: tuple[str, ...], approximate: bool, preprocess: str
) -> None:
    """Calibrates a YOLO on the last 32 pictures, and gives its mAP on the others. LABELS holds YOLO's text files."""
    pictures = sorted(images.glob("*.jpg"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        calibration = _copied(pictures[-_CALIBRATION_PICTURES:], folder / "calibration")
        held_out = _copied(pictures[:-_CALIBRATION_PICTURES], folder / "images")
        _copied(labels.glob("*.txt"), folder / "labels")
        if "vaikit" in quantizers:
            options = {"calib": calibration, "preprocess": preprocess, "letterbox": True, "approximate": approximate}
            built = _compiled(model, folder, task="detect", **options)
            _print("vaikit", verify.evaluate(built, held_out, rank_layers=False).accuracy.metrics)
        if "quark" in quantizers:
            imported, _ = read_model(model)
            letterboxed = named_or_given_preprocessing(preprocess, letterbox=True)
            first, second = (
                open_samples(part, interface_of(imported), preprocessing=letterboxed)
                for part in (calibration, held_out)
            )
            np.savez(folder / "data.npz", calibration=np.concatenate([x for feeds in first for x in feeds.values()]))
            quantize_with_quark("XINT8", model.absolute(), folder / "data.npz", folder / "quark.onnx")
            comparison = ModelComparison(FloatExecutor(imported), _OnOnnxruntime(imported, folder / "quark.onnx"), None)
            comparison.add(with_boxes(second, labels, None).calls())
            _print("Quark XINT8", comparison.metrics())


@main.command()
@click.argument("images", type=_FOLDER)
@click.option("--model", "name", default="microsoft/resnet-50", show_default=True, help="Its name on Hugging Face.")
def classifier(images: Path, name: str) -> None:
    """Gives top-1 on IMAGES, one for each ImageNet class in order. It calibrates on 32 of them, evenly spread."""
    import torch
    import transformers

    pictures = sorted(images.glob("*.JPEG"))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        module = transformers.AutoModelForImageClassification.from_pretrained(name, return_dict=False).eval()
        torch.onnx.export(module, (torch.zeros(1, 3, 224, 224),), folder / "model.onnx", dynamo=False, opset_version=17)
        spread = pictures[:: len(pictures) // _CALIBRATION_PICTURES][:_CALIBRATION_PICTURES]
        built = _compiled(folder / "model.onnx", folder, calib=_copied(spread, folder / "calib"), preprocess="torch")
        every = _copied(pictures, folder / "images")
        result = verify.evaluate(built, every, labels=np.arange(len(pictures)), rank_layers=False)
    _print("vaikit", result.top_k.values())
    print(f"SQNR of the logits: {min(result.accuracy.output_sqnr_db.values()):.1f} dB")


if __name__ == "__main__":
    main()
