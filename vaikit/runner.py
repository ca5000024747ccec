#!/usr/bin/env python3
"""Run the vaikit deployment in this folder, on the board.

    python3 run.py --selftest              check the DPU against stored outputs, byte for byte
    python3 run.py --benchmark             measured times beside the estimates
    python3 run.py IN.npz -o OUT.npz       arrays by input name; a .npy or image files do for one input

    from run import load
    outputs = load().run({"image": batch})

It needs Python 3.9, numpy, and the board's vart and xir. It imports onnxruntime only for a CPU subgraph that is more
than a softmax, sigmoid or reshape, and Pillow only to read images.
"""

# This is one file, importing nothing of vaikit, because it is copied to the board as run.py.

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import math
import os
import queue
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
import types
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np

FORMAT = 1
MANIFEST = "manifest.json"
SELFTEST = "selftest.npz"

Arrays = dict[str, np.ndarray]
Json = Mapping[str, Any]


class RunError(Exception):
    """The deployment cannot run. The message names the cause and the remedy."""


class InputError(RunError):
    """The data does not fit the model."""


class RangeWarning(UserWarning):
    """An input lies far from the range that the model was calibrated on."""


def _require(module: str, purpose: str, remedy: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RunError(f"{purpose} needs {module}, which cannot be imported ({error}). {remedy}") from error


def printable(text: object) -> str:
    """Text from a model, with its control characters spelled out so that a terminal shows them as text."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))


# Images

# A pixel of 0..255 becomes (pixel * scale - mean) / std, with the channels in `order`. `resize` is "stretch", or
# "crop", which keeps the aspect ratio and takes the centre `crop_share` of the shorter side.
_RAW = {"scale": 1.0, "mean": [0.0], "std": [1.0], "order": "rgb", "resize": "stretch", "crop_share": 1.0}
PREPROCESSING: dict[str, dict[str, Any]] = {
    "raw": _RAW,
    "unit": {**_RAW, "scale": 1 / 255},
    "tf": {**_RAW, "mean": [127.5], "std": [127.5]},
    "caffe": {**_RAW, "mean": [103.939, 116.779, 123.68], "order": "bgr"},
    "torch": {**_RAW, "scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
}
IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def load_image(path: str | os.PathLike[str], preprocessing: Json, shape: Sequence[int | None]) -> np.ndarray:
    """One image file as float32 of `shape`: NHWC or NCHW (N becomes 1), HWC, CHW or HW. None keeps the file's size."""
    settings = {**_RAW, **preprocessing}
    height, width, channels, channels_first = _image_layout(shape)
    pixels = _read_pixels(path, height, width, channels, settings)
    if settings["order"] == "bgr" and channels >= 3:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    mean, std = (np.asarray(settings[key], np.float32) for key in ("mean", "std"))
    if not {mean.size, std.size} <= {1, channels}:
        raise InputError(
            f"The preprocessing is for {max(mean.size, std.size)} channels, but the model takes {channels}. "
            "Choose another, or give a mean and a std that fit."
        )
    pixels = (pixels * np.float32(settings["scale"]) - mean) / std
    pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1) if channels_first else pixels, np.float32)
    return {2: pixels[..., 0], 3: pixels, 4: pixels[np.newaxis]}[len(shape)]


def _image_layout(shape: Sequence[int | None]) -> tuple[int | None, int | None, int, bool]:
    if len(shape) == 2:
        return shape[0], shape[1], 1, False
    if len(shape) in (3, 4):
        first, middle, last = shape[-3:]
        if last is not None and last in _IMAGE_MODES:
            return first, middle, last, False
        if first is not None and first in _IMAGE_MODES:
            return middle, last, first, True
    raise InputError(f"An input of shape {_text(shape)} is no image of 1, 3 or 4 channels. Give arrays instead.")


def _read_pixels(path: Any, height: int | None, width: int | None, channels: int, settings: Json) -> np.ndarray:
    Image = _require("PIL.Image", "Reading images", "Install it with `pip3 install pillow`.")
    try:
        with Image.open(path) as file:
            image = importlib.import_module("PIL.ImageOps").exif_transpose(file)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it.
                image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
            if "transparency" in image.info:
                image = image.convert("RGBA")
            image = image.convert(_IMAGE_MODES[channels])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from error
    size = (width or image.width, height or image.height)
    box = None
    if settings["resize"] == "crop":
        zoom = min(image.width / size[0], image.height / size[1]) * settings["crop_share"]
        left, top = max(0, image.width - size[0] * zoom) / 2, max(0, image.height - size[1] * zoom) / 2
        box = (left, top, image.width - left, image.height - top)
    image = image.resize(size, Image.BILINEAR, box)
    return np.asarray(image, np.float32).reshape(size[1], size[0], channels)


# Arrays


def quantize(values: np.ndarray, position: int) -> np.ndarray:
    """Round to int8 as the DPU does, saturating. VART itself would truncate and wrap."""
    # Halves are counted first: adding 0.5 straight away would carry the float just below 0.5 up to 1.
    with np.errstate(over="ignore"):
        halves = np.floor(np.asarray(values, np.float32) * np.float32(2.0 ** (position + 1)))
    return ((np.clip(halves, -256, 254).astype(np.int16) + 1) >> 1).astype(np.int8)


def range_warning(name: str, calibrated: Sequence[float], seen: Sequence[float]) -> str | None:
    """What to tell a user whose input has another range than the calibration data had, if it has."""
    (low, high), (seen_low, seen_high) = calibrated, seen
    span = high - low
    outside = seen_low < low - span / 4 or seen_high > high + span / 4
    if not (outside or 0 < max(abs(seen_low), abs(seen_high)) < span / 100):
        return None
    return (
        f"Input '{printable(name)}' has values in {seen_low:.4g}..{seen_high:.4g}, but the model was calibrated on "
        f"{low:.4g}..{high:.4g}, so the outputs may be wrong. Preprocess both alike, or calibrate on data like this."
    )


def read_arrays(path: str | os.PathLike[str]) -> Arrays:
    """The arrays of a .npz or .npy file, by name."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # numpy, zipfile and zlib each have errors of their own for a damaged file.
        raise InputError(f"{path} is no .npz or .npy file of plain arrays. Write it with numpy.savez.") from error
    return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}


def write_arrays(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    """Write a .npz file, or one array as .npy, whole or not at all. Unlike numpy.savez, this takes any name."""
    is_npy = Path(path).suffix.lower() == ".npy"
    if is_npy and len(arrays) != 1:
        raise RunError(f"There are {len(arrays)} outputs, but {path} would hold one. Name a .npz file.")
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        if path.exists() and not path.is_file():
            raise RunError(f"Cannot write {path}: it is not a plain file. Name a .npz file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") if is_npy else zipfile.ZipFile(partial, "w") as file:
            for name, array in arrays.items():
                plain = array.astype(str) if array.dtype.kind == "O" else array
                if isinstance(file, zipfile.ZipFile):
                    with file.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                        np.save(member, plain)
                else:
                    np.save(file, plain)
        os.replace(partial, path)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def _text(shape: Iterable[int | None]) -> str:
    return "(" + ", ".join("?" if size is None else str(size) for size in shape) + ")"


def _to_graph(port: Json, given: Any) -> np.ndarray:
    """A user's array in the port's type, with a batch axis if it lacked one."""
    name, wanted = port["name"], np.dtype(port["dtype"])
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InputError(f"Input '{name}' is not an array: {error}") from error
    if wanted.kind not in "OUS":
        if array.dtype.kind not in ("biufc" if wanted.kind == "c" else "biuf"):
            raise InputError(f"Input '{name}' holds {array.dtype}, but the model takes {wanted}.")
        if array.dtype.kind in "fc" and np.isnan(array).any():
            raise InputError(f"Input '{name}' holds NaN. Check how the data was prepared.")
        with np.errstate(invalid="ignore"):
            converted = array.astype(wanted, copy=False)
        if wanted.kind in "biu" and not np.array_equal(converted, array):
            raise InputError(f"Input '{name}' holds {array.dtype} values that do not fit the model's {wanted}.")
        array = converted
    if port["batched"] and port["shape"] is not None and array.ndim == len(port["shape"]) - 1:
        array = array[np.newaxis]
    return array


def _padded(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if array.shape == tuple(shape):
        return array
    return np.pad(array, [(0, size - array.shape[axis]) for axis, size in enumerate(shape)])


def _fitted_shape(port: Json, array: np.ndarray) -> tuple[int, ...]:
    """The shape that an array of the right rank must have, whatever its batch."""
    if port["shape"] is None:
        return array.shape
    free = [size is None or (axis == 0 and port["batched"]) for axis, size in enumerate(port["shape"])]
    return tuple(array.shape[axis] if free[axis] else size for axis, size in enumerate(port["shape"]))


def _fits(port: Json, array: np.ndarray, pad: bool) -> bool:
    if port["shape"] is not None and len(port["shape"]) != array.ndim:
        return False
    shape = _fitted_shape(port, array)
    return shape == array.shape or (pad and all(array.shape[axis] <= size for axis, size in enumerate(shape)))


def _is_whole(port: Json, array: np.ndarray) -> bool:
    """Whether an array that fits has the compiled batch size, too."""
    return not port["shape"] or port["shape"][0] in (None, len(array))


# The CPU's share


def _softmax(values: np.ndarray, axis: int = -1) -> np.ndarray:
    powers = np.exp(values - values.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _sigmoid(values: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(values))
    return np.where(values >= 0, 1 / (1 + small), small / (1 + small))


# ONNX operators that run without onnxruntime. Keyword arguments are the operator's attributes.
NUMPY_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    "Softmax": _softmax,
    "Sigmoid": _sigmoid,
    "Tanh": np.tanh,
    "Identity": lambda values: values,
    "Reshape": lambda values, shape: values.reshape(shape),
    "Transpose": lambda values, perm=None: values.transpose(perm),
    "Concat": lambda *values, axis: np.concatenate(values, axis),
}


def _numpy_step(step: Json) -> Callable[[Arrays], Arrays]:
    def run(feeds: Arrays) -> Arrays:
        values = dict(feeds)
        for node in step["numpy"]:
            operands = [values[name] for name in node["inputs"]]
            values[node["output"]] = NUMPY_OPERATORS[node["op"]](*operands, **node["attributes"])
        return {name: values[name] for name in step["outputs"]}

    return run


def _onnx_step(step: Json, folder: Path) -> Callable[[Arrays], Arrays]:
    runtime = _require("onnxruntime", f"The CPU subgraph {step['name']}", "Install it with `pip3 install onnxruntime`.")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    # Idle threads that spin would take the CPU from the other subgraphs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Fusing those would change the results.
    arguments = (folder / step["file"]).read_bytes(), options, ["CPUExecutionProvider"]
    # This pass moves a Resize to channels last, where a bicubic one fails once it runs.
    skipped = ["TransposeOptimizer_CPUExecutionProvider"]
    try:
        session = runtime.InferenceSession(*arguments, enable_fallback=False, disabled_optimizers=skipped)
    except Exception:  # The optimizer breaks some valid graphs, such as a Transpose before a linear Resize.
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = runtime.InferenceSession(*arguments, enable_fallback=False)
    wanted = [value.name for value in session.get_inputs()]

    def run(feeds: Arrays) -> Arrays:
        results = session.run(step["outputs"], {name: feeds[name] for name in wanted})
        return {name: results[index] for index, name in enumerate(step["outputs"])}

    return run


def _python_step(step: Json, folder: Path) -> Callable[[Arrays], Arrays]:
    path = folder / step["file"]
    module = sys.modules[f"vaikit_{path.stem}"] = types.ModuleType(f"vaikit_{path.stem}")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    function, one_at_a_time = getattr(module, step["function"]), threading.Lock()
    constants = read_arrays(folder / step["constants"]) if step["constants"] else {}

    def run(feeds: Arrays) -> Arrays:
        values = {**constants, **feeds}
        with one_at_a_time:  # The function gets copies, which it may change.
            results = function(*(np.array(values[name]) for name in step["arguments"]))
        if not isinstance(results, (tuple, list)):
            results = (results,)
        if len(results) != len(step["outputs"]):
            raise RunError(f"{step['function']} returned {len(results)} arrays instead of {len(step['outputs'])}.")
        return {name: np.asarray(results[index], step["dtypes"][index]) for index, name in enumerate(step["outputs"])}

    return run


# The DPU's share


class Dpu(Protocol):
    """What executes DPU subgraphs: VART on a board, and vaikit's simulator or reference executor on a host."""

    cores: int

    def tensors(self, subgraph: str) -> dict[str, tuple[int, int]]:
        """The size and the position of each input and output; nothing if there is no such subgraph."""

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        """Call the subgraph once for each item of axis 0. Tensors are int8, under their names in the xmodel."""


def _query_board() -> list[int]:
    """Each DPU core's fingerprint, or nothing where the board cannot be asked."""
    tool = shutil.which("xdputil")
    if tool is None:
        return []
    try:
        answer = subprocess.run([tool, "query"], capture_output=True, text=True, errors="replace", timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    fingerprints = (int(digits, 16) for digits in re.findall(r'"fingerprint"\s*:\s*"(?:0[xX])?([0-9a-fA-F]+)"', answer))
    return [fingerprint for fingerprint in fingerprints if fingerprint]  # The softmax core has 0.


class Vart:
    """The board's DPU cores, through AMD's runtime."""

    def __init__(self, xmodel: Path, cores: int) -> None:
        remedy = "They come with the board's Vitis AI or DPU-PYNQ image. On a host, use `vaikit run` with --on sim."
        xir, vart = (_require(module, "Running on the DPU", remedy) for module in ("xir", "vart"))
        if not xmodel.is_file():
            raise RunError(f"{xmodel} is missing. Copy the whole deployment folder.")
        self._graph = xir.Graph.deserialize(str(xmodel))  # The subgraphs live only as long as their graph.
        children = self._graph.get_root_subgraph().toposort_child_subgraph()
        subgraphs = [child for child in children if child.has_attr("device") and child.get_attr("device") == "DPU"]
        board = _query_board()
        for subgraph in subgraphs:
            _check_fingerprint(xmodel, subgraph.get_attr("dpu_fingerprint"), board)
        self.cores = len(board) or cores
        self._threads = ThreadPoolExecutor(self.cores)
        self._idle: dict[str, queue.SimpleQueue[Any]] = {}
        self._tensors: dict[str, dict[str, tuple[int, int]]] = {}
        for subgraph in subgraphs:
            # Runners get cores in turn as they are made, so these cover every core.
            idle = self._idle[subgraph.get_name()] = queue.SimpleQueue()
            for _ in range(self.cores):
                idle.put(runner := vart.Runner.create_runner(subgraph, "run"))
            self._tensors[subgraph.get_name()] = {
                each.name: (math.prod(each.dims), each.get_attr("fix_point"))
                for each in (*runner.get_input_tensors(), *runner.get_output_tensors())
            }

    def tensors(self, subgraph: str) -> dict[str, tuple[int, int]]:
        return self._tensors.get(subgraph, {})

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        count = len(next(iter(inputs.values())))
        items = [{name: array[index] for name, array in inputs.items()} for index in range(count)]
        results = list((self._threads.map if count > 1 else map)(lambda item: self._call(subgraph, item), items))
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def _call(self, subgraph: str, item: Arrays) -> Arrays:
        runner = self._idle[subgraph].get()  # A runner is not re-entrant.
        try:
            # VART goes by the order of its own tensors, ignores strides, and wants even inputs writable.
            inputs = [item[each.name].reshape(each.dims).copy() for each in runner.get_input_tensors()]
            outputs = {each.name: np.empty(each.dims, np.int8) for each in runner.get_output_tensors()}
            job = runner.execute_async(inputs, list(outputs.values()))
            status = runner.wait(job) or job[1]
        finally:
            self._idle[subgraph].put(runner)
        if status:
            raise RunError(f"VART ended {subgraph} with status {status}. See `dmesg` on the board.")
        return outputs


def _check_fingerprint(xmodel: Path, built: int, board: Sequence[int]) -> None:
    """VART would kill the process at the first call."""
    for fingerprint in board:
        if fingerprint != built:
            raise RunError(
                f"{xmodel.name} was built for fingerprint {built:#x}, but this board's DPU is {fingerprint:#x}. "
                f"Rebuild it on the host:\n  vaikit compile {xmodel.parent.name} --arch {fingerprint:#x} -o rebuilt\n"
                f"or, from the xmodel alone, and then copy the new xmodel over this one:\n"
                f"  vaikit compile {xmodel.name} --arch {fingerprint:#x} -o rebuilt"
            )


def _check_tensors(step: Json, dpu: Dpu, xmodel: str) -> None:
    """An xmodel may be swapped for a rebuilt one, but with other positions it would give wrong numbers."""
    listed = (*step["tensors_in"], *step["tensors_out"])
    # Only sizes count, since AMD's compiler may leave a first or last reshape out of its subgraph.
    if dpu.tensors(step["subgraph"]) != {
        each["name"]: (math.prod(each["shape"][1:]), each["position"]) for each in listed
    }:
        raise RunError(
            f"{xmodel} does not belong to this deployment: it has no subgraph {step['subgraph']!r} with the tensors "
            "that the manifest lists. Copy the whole folder again, or compile again."
        )


def _dpu_step(step: Json, dpu: Dpu) -> Callable[[Arrays], Arrays]:
    def run(feeds: Arrays) -> Arrays:
        inputs = {}
        for tensor in step["tensors_in"]:
            values = feeds[tensor["value"]]
            if np.isnan(values).any():
                raise InputError(f"'{tensor['value']}' holds NaN, which the DPU cannot take. Check the inputs.")
            inputs[tensor["name"]] = quantize(values, tensor["position"]).reshape(tensor["shape"])
        results = dpu.run(step["subgraph"], inputs)
        return {
            tensor["value"]: results[tensor["name"]].reshape(tensor["shape"]) * np.float32(2.0 ** -tensor["position"])
            for tensor in step["tensors_out"]
        }

    return run


# The deployment


def read_manifest(folder: Path) -> Json:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise RunError(
            f"{folder} is no deployment folder: cannot read {MANIFEST} ({error.strerror}). `vaikit compile` makes one."
        ) from error
    except (ValueError, RecursionError) as error:
        raise RunError(f"{path} is damaged ({error}). Copy the folder again, or compile again.") from error
    found = manifest.get("format") if isinstance(manifest, dict) else None
    if found != FORMAT:
        raise RunError(
            f"{path} has format {found!r:.20}, but this version of vaikit reads format {FORMAT}. Compile again."
        )
    return manifest


def selftest_key(step: str, side: str, index: int) -> str:
    return f"{step}.{side}.{index}"


class Runner:
    """A deployment, ready to run. It is handed the executor of its DPU subgraphs, if it has any."""

    def __init__(self, folder: Path, manifest: Json, dpu: Dpu | None) -> None:
        self.folder, self.manifest, self._dpu = folder, manifest, dpu
        self._steps: dict[str, Callable[[Arrays], Arrays]] = {}
        self._preparing = threading.Lock()
        self._states: list[Arrays] = []
        self._seconds: dict[str, list[float]] | None = None
        if dpu:
            for step in self.dpu_steps():
                _check_tensors(step, dpu, manifest["xmodel"])

    @property
    def cores(self) -> int:
        return self._dpu.cores if self._dpu else 1

    def prepare(self) -> None:
        """Load every subgraph now, and not at its first use."""
        for variant in self.manifest["variants"]:
            for step in variant["steps"]:
                with _blaming(step):
                    self._prepared(step)

    def reset(self) -> None:
        """Forget the state that recurrent layers carry from one call to the next."""
        self._states = []

    def run(self, inputs: Any, *, pad: bool = False, progress: Callable[[int, int], None] | None = None) -> Arrays:
        """Run a batch of any size: arrays by input name, in a list, or just the one. Outputs are in the model's order.

        With `pad`, an input shorter than a compiled length gets zeros at its end. `progress` is told the calls done
        and the calls in all.
        """
        arrays = self._by_name(inputs)
        variant = self._choose_variant(arrays, pad or self.manifest["pad"])
        self._warn_of_ranges(arrays)
        for port in variant["inputs"]:
            array = _padded(arrays[port["name"]], _fitted_shape(port, arrays[port["name"]]))
            if array.dtype.kind == "c":
                array = np.stack([array.real, array.imag], -1)
            arrays[port["name"]] = array.astype(port["graph_dtype"], copy=False)
        pieces, samples = self._split(variant, arrays)
        self._add_states(variant, pieces)
        results = []
        with ThreadPoolExecutor(self.cores + 1) as threads:  # One more, for the CPU's share.
            mapping: Any = threads.map if len(pieces) > 1 and self.cores > 1 else map
            for result in mapping(lambda piece: self._execute(variant, piece), pieces):
                results.append(result)
                if progress:
                    progress(len(results), len(pieces))
        if variant["states"]:
            self._states = [{each["input"]: result[each["output"]] for each in variant["states"]} for result in results]
        return {port["name"]: _join(port, results, samples) for port in variant["outputs"]}

    def read_inputs(self, paths: Sequence[str | os.PathLike[str]]) -> Any:
        """The inputs in one .npz or .npy file, or in images or folders of them, prepared as for calibration."""
        paths = [file for path in paths for file in (_images_in(path) if os.path.isdir(path) else [path])]
        if len(paths) == 1 and not _is_image(paths[0]):
            return read_arrays(paths[0])
        ports, preprocessing = self.manifest["variants"][-1]["inputs"], self.manifest["preprocessing"]
        if len(ports) != 1 or ports[0]["shape"] is None or not all(map(_is_image, paths)):
            raise InputError("Give one .npz file with an array for each input, or images to a model of one input.")
        if preprocessing is None:
            raise InputError("No image preprocessing was recorded. Compile with --preprocess, or give arrays.")
        shape = ports[0]["shape"][1:] if ports[0]["batched"] else ports[0]["shape"]
        images = [load_image(path, preprocessing, shape) for path in paths]
        if len({image.shape for image in images}) > 1:
            raise InputError("The images differ in size, and the model fixes none. Run them one at a time.")
        batch = np.stack(images) if ports[0]["batched"] else np.concatenate(images)
        return batch if np.dtype(ports[0]["dtype"]).kind == "f" else np.rint(batch)

    def selftest(self) -> dict[str, int]:
        """For each DPU subgraph, how many output bytes differ from the stored ones, over a call for each core."""
        if self._dpu is None:
            return {}
        stored, wrong = read_arrays(self.folder / SELFTEST), {}
        for step in self.dpu_steps():
            try:
                inputs, expected = (
                    {
                        tensor["name"]: stored[selftest_key(step["name"], side, index)]
                        for index, tensor in enumerate(step[side])
                    }
                    for side in ("tensors_in", "tensors_out")
                )
            except KeyError as error:
                raise RunError(f"{SELFTEST} lacks {error}, which the manifest names. Compile again.") from None
            results = self._dpu.run(step["subgraph"], {name: x.repeat(self.cores, 0) for name, x in inputs.items()})
            wrong[step["name"]] = sum(
                int((results[name].reshape(self.cores, -1) != want.ravel()).sum()) for name, want in expected.items()
            )
        return wrong

    def dpu_steps(self) -> list[Json]:
        return [step for variant in self.manifest["variants"] for step in variant["steps"] if step["kind"] == "dpu"]

    def profile(self, inputs: Any, repeats: int) -> dict[str, float]:
        """The median seconds that each subgraph takes for one call of the model."""
        self.run(inputs)
        self._seconds = {}
        try:
            for _ in range(repeats):
                self.run(inputs)
            return {name: statistics.median(times) for name, times in self._seconds.items()}
        finally:
            self._seconds = None
            self.reset()

    def example_inputs(self) -> Arrays:
        """Seeded noise in the calibrated range, and zeros for inputs that are not real numbers."""
        random, arrays = np.random.RandomState(0), {}
        for port in self.manifest["variants"][-1]["inputs"]:
            if port["shape"] is None or None in port["shape"]:
                raise InputError(f"Input '{port['name']}' has no fixed shape to make up data for. Give an input file.")
            is_float = np.dtype(port["dtype"]).kind in "fc"
            low, high = self.manifest["ranges"].get(port["name"], (0, 1)) if is_float else (0, 0)
            arrays[port["name"]] = np.asarray(random.uniform(low, high, port["shape"])).astype(port["dtype"])
        return arrays

    def _by_name(self, inputs: Any) -> Arrays:
        ports = self.manifest["variants"][0]["inputs"]
        names = [port["name"] for port in ports]
        if not isinstance(inputs, Mapping):
            is_list = isinstance(inputs, (list, tuple)) and len(inputs) == len(names)
            if is_list and len(names) == 1:  # It is a list of one batch, or else a batch of one sample.
                is_list = len(getattr(inputs[0], "shape", ())) == len(ports[0]["shape"] or ()) > 0
            inputs = {name: inputs[index] for index, name in enumerate(names)} if is_list else {"arr_0": inputs}
        if len(names) == len(inputs) == 1:
            inputs = {names[0]: next(iter(inputs.values()))}
        if missing := [name for name in names if name not in inputs]:
            raise InputError(f"The data lacks the inputs {missing}; it has {list(inputs)}. Name the arrays {names}.")
        return {port["name"]: _to_graph(port, inputs[port["name"]]) for port in ports}

    def _choose_variant(self, arrays: Arrays, pad: bool) -> Json:
        variants = self.manifest["variants"]  # Shortest first.

        def fitting(pad: bool) -> list[Json]:
            return [each for each in variants if all(_fits(port, arrays[port["name"]], pad) for port in each["inputs"])]

        if found := fitting(False) or fitting(pad):
            exact = [each for each in found if all(_is_whole(port, arrays[port["name"]]) for port in each["inputs"])]
            return (exact or found)[0]
        given = ", ".join(f"'{name}' {_text(array.shape)}" for name, array in arrays.items())
        wanted = " or ".join(
            ", ".join(f"'{port['name']}' {_text(port['shape'] or ())}" for port in each["inputs"]) for each in variants
        )
        remedy = "Reshape the data, or compile with that --shape."
        if fitting(True):
            remedy += " If zeros at the end do no harm, use --pad."
        if any(_is_transposed(port, arrays[port["name"]]) for port in variants[0]["inputs"]):
            remedy = "The axes seem to be in another order (channels first or last): transpose the data."
        raise InputError(f"The data has {given}, but the model takes {wanted}. {remedy}")

    def _warn_of_ranges(self, arrays: Arrays) -> None:
        for name, calibrated in self.manifest["ranges"].items():
            array = arrays[name]
            if array.size and (text := range_warning(name, calibrated, (float(array.min()), float(array.max())))):
                warnings.warn(text, RangeWarning, stacklevel=3)

    def _split(self, variant: Json, arrays: Arrays) -> tuple[list[Arrays], int | None]:
        """Pieces of the compiled batch size, and the number of samples in them if the batch had to be cut or filled."""
        sizes = {port["name"]: port["shape"][0] for port in variant["inputs"] if port["batched"] and port["shape"]}
        counts = {name: len(arrays[name]) for name in sizes}
        if 0 in counts.values():
            raise InputError("The batch is empty.")
        if all(size in (None, counts[name]) for name, size in sizes.items()):
            return [arrays], None
        if len(set(counts.values())) > 1:
            raise InputError(f"The inputs hold different numbers of samples: {counts}.")
        samples, size = max(counts.values()), max(size or 1 for size in sizes.values())
        unbatched = [port["name"] for port in variant["outputs"] if not port["batched"]]
        if unbatched or not self.manifest["independent_samples"]:
            cause = "it does not treat each on its own"
            if unbatched:
                cause = f"axis 0 of its output '{unbatched[0]}' does not count samples"
            raise InputError(
                f"The model was compiled for a batch of {size}, and {samples} samples cannot be run in pieces, because "
                f"{cause}. Give {size} at a time, or compile with that batch in --shape."
            )
        # The last piece is filled with copies of the last sample.
        rows = [
            np.s_[start : start + size]
            if start + size <= samples
            else np.arange(start, start + size).clip(0, samples - 1)
            for start in range(0, samples, size)
        ]
        return [{**arrays, **{name: arrays[name][row] for name in sizes}} for row in rows], samples

    def _add_states(self, variant: Json, pieces: list[Arrays]) -> None:
        if self._states and len(self._states) != len(pieces):
            raise InputError("The batch size changed, but each sample has a state from the last call. Call reset().")
        zeros = {each["input"]: np.zeros(each["shape"], each["dtype"]) for each in variant["states"]}
        for index, piece in enumerate(pieces):
            piece.update(self._states[index] if self._states else zeros)

    def _execute(self, variant: Json, feeds: Arrays) -> Arrays:
        """One call of the model at its compiled batch size."""
        values = dict(feeds)
        for step in variant["steps"]:
            with _blaming(step):
                run, start = self._prepared(step), time.perf_counter()
                values.update(run({name: values[name] for name in step["inputs"]}))
            if self._seconds is not None:
                self._seconds.setdefault(step["name"], []).append(time.perf_counter() - start)
        kept = [port["name"] for port in variant["outputs"]] + [state["output"] for state in variant["states"]]
        return {name: values[name] for name in kept}

    def _prepared(self, step: Json) -> Callable[[Arrays], Arrays]:
        with self._preparing:
            if step["name"] not in self._steps:
                if step["kind"] == "dpu" and self._dpu:
                    run = _dpu_step(step, self._dpu)
                elif step["kind"] == "python":
                    run = _python_step(step, self.folder)
                else:
                    run = _numpy_step(step) if step["numpy"] else _onnx_step(step, self.folder)
                self._steps[step["name"]] = run
            return self._steps[step["name"]]


@contextlib.contextmanager
def _blaming(step: Json) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class, and a user's code may raise any.
        raise RunError(f"Subgraph {step['name']} failed: {type(error).__name__}: {error}") from error


def _is_image(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in IMAGE_SUFFIXES


def _images_in(folder: str | os.PathLike[str]) -> list[str | os.PathLike[str]]:
    found = [path for path in sorted(Path(folder).rglob("[!.]*")) if _is_image(path)]
    if not found:
        raise InputError(f"The folder {folder} holds no images. Give a .npz or .npy file, or images.")
    return [*found]


def _is_transposed(port: Json, array: np.ndarray) -> bool:
    wanted = tuple(size or 0 for size in port["shape"] or ())[1:]
    return wanted != array.shape[1:] and sorted(wanted) == sorted(array.shape[1:])


def _join(port: Json, results: Sequence[Arrays], samples: int | None) -> np.ndarray:
    """An output in the model's own type, from the pieces of a batch."""
    pieces = [result[port["name"]] for result in results]
    if len({piece.shape for piece in pieces}) > 1:
        raise InputError(
            f"Output '{port['name']}' has another shape for each sample, so the batch cannot be joined. "
            "Run the samples one at a time, or compile with this batch in --shape."
        )
    array = pieces[0] if samples is None else np.concatenate(pieces)[:samples]
    if np.dtype(port["dtype"]).kind == "c":
        array = array[..., 0] + 1j * array[..., 1]
    return np.asarray(array).astype(port["dtype"], copy=False)


def load(folder: str | os.PathLike[str] | None = None) -> Runner:
    """The deployment in `folder`, by default the one that holds this file, on the board's DPU."""
    folder = (Path(__file__).parent if folder is None else Path(folder)).resolve()
    manifest = read_manifest(folder)
    dpu = Vart(folder / manifest["xmodel"], manifest["target"]["cores"]) if manifest["xmodel"] else None
    return Runner(folder, manifest, dpu)


# The command line


def describe_outputs(outputs: Arrays) -> list[str]:
    lines = []
    for name, array in outputs.items():
        line = f"{printable(name)}: {array.dtype} {_text(array.shape)}"
        if array.ndim == 2 and array.dtype.kind == "f" and array.shape[1] > 1:
            line += f", largest at {array.argmax(1)[:16].tolist()}" + (" ..." if len(array) > 16 else "")
        lines.append(line)
    return lines


def _print_selftest(runner: Runner) -> bool:
    wrong = runner.selftest()
    for name, count in wrong.items():
        print(f"{name}: {f'{count} bytes differ from the stored outputs' if count else 'every byte is right'}")
    failed = any(wrong.values())
    print("Self-test FAILED. Copy the folder again; if it still fails, report it." if failed else "Self-test passed.")
    return not failed


def _print_benchmark(runner: Runner, inputs: Any, repeats: int) -> None:
    seconds = runner.profile(inputs, repeats)
    cycles_a_ms = runner.manifest["target"]["clock_mhz"] * 1000
    estimates = {step["name"]: f"{step['cycles'] / cycles_a_ms:.3f}" for step in runner.dpu_steps()}
    print(f"{'subgraph':<20}{'measured ms':>14}{'estimated ms':>14}")
    for name, measured in seconds.items():
        print(f"{name:<20}{measured * 1000:>14.3f}{estimates.get(name, '-'):>14}")
    print(f"{'total':<20}{sum(seconds.values()) * 1000:>14.3f}")
    print("A measured DPU time includes rounding and copying its tensors; an estimate is the DPU's work alone.")
    if not runner.manifest["variants"][0]["states"]:
        start, calls = time.perf_counter(), repeats * runner.cores
        with ThreadPoolExecutor(runner.cores + 1) as threads:
            list(threads.map(lambda _: runner.run(inputs), range(calls)))
        print(f"{calls / (time.perf_counter() - start):.1f} calls a second on {runner.cores} DPU core(s)")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "inputs", nargs="*", help="a .npz or .npy file, or image files; without any, the self-test runs"
    )
    parser.add_argument("-o", "--output", help="the .npz file to write the outputs to")
    parser.add_argument("--selftest", action="store_true", help="check each DPU subgraph against stored outputs")
    parser.add_argument("--benchmark", action="store_true", help="print measured times beside the estimates")
    parser.add_argument("--repeats", type=int, default=20, help="how many runs --benchmark times (default 20)")
    parser.add_argument("--pad", action="store_true", help="fill a short input with zeros up to a compiled length")
    options = parser.parse_args(arguments)
    if options.repeats < 1 or (options.output and not options.inputs):
        parser.error("--repeats must be at least 1" if options.repeats < 1 else "-o needs an input file")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        runner = load()
        if (options.selftest or not (options.inputs or options.benchmark)) and not _print_selftest(runner):
            return 1
        inputs = runner.read_inputs(options.inputs) if options.inputs else None
        if inputs is not None:
            outputs = runner.run(inputs, pad=options.pad)
            print("\n".join(describe_outputs(outputs)))
            if options.output:
                write_arrays(options.output, outputs)
        if options.benchmark:
            _print_benchmark(runner, runner.example_inputs() if inputs is None else inputs, options.repeats)
    except RunError as error:
        print("Error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 1
    except (LookupError, TypeError, ValueError) as error:  # Only a host checks the manifest.
        print(f"Error: the deployment is damaged ({error!r}). Copy the whole folder again.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
