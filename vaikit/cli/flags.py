"""These flags belong to the commands that start from a model."""

import contextlib
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from vaikit.cli.command import PATH

if TYPE_CHECKING:
    from vaikit.compiler.options import Options

Function = TypeVar("Function", bound=Callable[..., Any])

_IMAGE_SETTINGS = ("mean", "std", "crop_share", "resize")


def _shapes(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, list[tuple[int, ...]]]:
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for value in values:
        name, _equals, text = value.rpartition("=")
        axes = [re.split(r"[/|]", axis) for axis in re.split(r"[,x]", re.sub(r"[\s()\[\]]", "", text).rstrip(","))]
        counts = {len(sizes) for sizes in axes} - {1}
        if len(counts) > 1 or not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", size) for sizes in axes for size in sizes):
            raise click.BadParameter(
                f"{value!r} is no shape. Give every size, the batch included, as in image=1,224,224,3, "
                "or several lengths, as in audio=1,8000/16000."
            )
        for index in range(max(counts, default=1)):
            shapes.setdefault(name.strip(), []).append(tuple(int(sizes[index % len(sizes)]) for sizes in axes))
    return shapes


def _bindings(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    bindings: dict[str, str] = {}
    for value in values:
        node, function = _node_and_function(value)
        if not (node and function):
            raise click.BadParameter(f"{value!r} is neither NODE=file.py:function nor NODE=gather_tree.")
        if bindings.setdefault(node, function) != function:
            raise click.BadParameter(f"{node!r} is bound twice.")
    return bindings


def _node_and_function(binding: str) -> tuple[str, str]:
    """Cuts at the "=" that an existing file follows, or else at the last, since names and paths may both hold one."""
    cuts = [(binding[: sign.start()], binding[sign.end() :]) for sign in re.finditer("=", binding)]
    with_file = (cut for cut in cuts if os.path.isfile(cut[1].rpartition(":")[0]))
    return next(with_file, cuts[-1] if cuts else (binding, ""))


def _names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for value in values for name in value.split(",") if name.strip())


def _numbers(value: str) -> list[float]:
    with contextlib.suppress(ValueError):
        return [float(number) for number in value.strip("()[] ").split(",")]
    raise click.BadParameter(f"{value!r} is not a number, or one for each channel with commas between.")


def _share(value: str) -> float:
    with contextlib.suppress(ValueError):
        share = float(value.removesuffix("%")) / (100 if value.endswith("%") else 1)
        if 0 <= share <= 1:
            return share
    raise click.BadParameter(f"{value!r} is no share. Give one such as 0.95 or 95%.")


def _all_of(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


model_flags = _all_of(
    click.argument("model", type=PATH),
    click.option(
        "-a",
        "--arch",
        required=True,
        metavar="ARCH",
        help="A board (ZCU104, KV260:pynq), DPU name or fingerprint, arch.json, board.json or `xdputil query` output.",
    ),
    click.option("-n", "--name", metavar="NAME", help="The model's name.  [default: its file's]"),
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_shapes,
        metavar="NAME=1,224,224,3",
        help="Fix an input's shape. For several lengths, repeat it, or write audio=1,8000/16000.",
    ),
    click.option("--inputs", multiple=True, callback=_names, metavar="A,B", help="Start at these tensors or layers."),
    click.option("--outputs", multiple=True, callback=_names, metavar="A,B", help="End at these tensors or layers."),
    click.option("--custom-layers", type=PATH, metavar="FILE.py", help="The file that defines custom Keras layers."),
    click.option(
        "--bind",
        multiple=True,
        callback=_bindings,
        metavar="NODE=FILE.py:FUNC",
        help="Compute a PyFunc, a Lambda or a custom operator with a NumPy function, or with gather_tree. Repeatable.",
    ),
    click.option("--trust", is_flag=True, help="Let code that is stored in the model's file run."),
    click.option(
        "--placement",
        type=click.Choice(["fastest", "dpu", "cpu"]),
        default="fastest",
        show_default=True,
        help="Use the DPU where that is estimated to save time, wherever it can be used, or nowhere.",
    ),
    click.option(
        "--attention",
        type=click.Choice(["cpu", "dpu"]),
        default="cpu",
        show_default=True,
        help="Where attention multiplies two activations. The DPU needs a form not seen in AMD's own code.",
    ),
    click.option("--approximate", is_flag=True, help="Prefer cheaper, less accurate circuits for SiLU and the like."),
    click.option("--exact-activations", is_flag=True, help="Keep SiLU, sigmoid and the like exact, on the CPU."),
    click.option("--cpu", multiple=True, metavar="LAYER", help="Keep this layer in float, on the CPU. Repeatable."),
    click.option("--min-dpu-share", type=_share, metavar="0..1", help="Keep this share of MACs on the DPU."),
    click.option("--max-dpu-subgraphs", type=click.IntRange(0), metavar="N", help="Make at most N DPU subgraphs."),
    click.option("--dump", type=PATH, metavar="DIR", help="Write the model after every stage there, as ONNX."),
)

calibration_flags = _all_of(
    click.option(
        "--calib",
        type=PATH,
        metavar="DATA",
        help="Typical inputs: a .npy or .npz file, or a folder of images or WAV files. Without any, noise is used.",
    ),
    click.option("--calib-limit", type=click.IntRange(1), metavar="N", help="Calibrate on at most N samples."),
    click.option(
        "--preprocess",
        type=click.Choice(["raw", "unit", "tf", "caffe", "torch", "yolox"]),
        help="How image files become inputs: 0..255, 0..1, -1..1, or as Caffe, torchvision or YOLOX do.",
    ),
    click.option("--mean", type=_numbers, metavar="R,G,B", help="Subtract this, in place of --preprocess's own."),
    click.option("--std", type=_numbers, metavar="R,G,B", help="Divide by this, in place of --preprocess's own."),
    click.option(
        "--crop",
        "crop_share",
        type=click.FloatRange(0, 1, min_open=True),
        metavar="SHARE",
        help="Take this share of an image's centre (ImageNet: 0.875), and not the whole image stretched.",
    ),
    click.option(
        "--letterbox",
        "resize",
        flag_value="letterbox",
        default=None,
        help="Keep an image's proportions, between grey bars, as detectors are trained.",
    ),
    click.option(
        "--sample-rate",
        type=click.IntRange(1),
        metavar="HZ",
        help="Resample sound files to this rate.  [default: that of the calibration files]",
    ),
    click.option(
        "--task",
        type=click.Choice(["classify", "detect", "segment"]),
        help="Measure the accuracy in these terms, and let `run` and `predict` give classes, boxes or masks.",
    ),
    click.option(
        "--effort",
        type=click.Choice(["default", "high"]),
        default="default",
        help="high spends longer on rounding the weights.",
    ),
    click.option("--min-sqnr", type=float, metavar="DB", help="Reach this accuracy, at the least cost in time."),
)


def options_from(flags: dict[str, Any]) -> "Options":
    from vaikit.compiler.options import Options, image_preprocessing

    changes = {key: value for key in _IMAGE_SETTINGS if (value := flags.pop(key, None)) is not None}
    return Options(preprocess=image_preprocessing(flags.pop("preprocess", None), changes), **flags)
