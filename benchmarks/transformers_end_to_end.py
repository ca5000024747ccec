"""Measures trained transformers: accuracy on data that calibration did not see, the host's time, and the compile.

    OMP_NUM_THREADS=1 python -m benchmarks.transformers_end_to_end [CASE...] --photographs DIR --speech DIR

The photographs are any 24 or more JPEG files, such as those of GitHub's EliSchwartz/imagenet-sample-images. The speech
is the test data of CMU PocketSphinx, whose ten WAV files are judged, and whose raw files help to calibrate. Models come
from Hugging Face, and need PyTorch only for their first export. The texts are this manual's.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

import vaikit
from examples import whisper
from tests.ship.vart_board import HAS_VART
from vaikit import runtime
from vaikit.deployment.manifest import read_manifest
from vaikit.runtime.manifest import nested_steps
from vaikit.runtime.messages import RangeWarning
from vaikit.runtime.sessions import open_session

SPEECH_MODELS = {
    "encoder": "openai/whisper-tiny",
    "whisper": "openai/whisper-tiny",
    "base-encoder": "openai/whisper-base",
}
WAVEFORM_MODELS = {"wav2vec2": "facebook/wav2vec2-base-960h"}
PICTURE_MODELS = {"dinov2": "facebook/dinov2-small", "vit": "google/vit-base-patch16-224"}
TEXT_MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "distilbert": "distilbert/distilbert-base-uncased",
}
CASES = (*SPEECH_MODELS, *WAVEFORM_MODELS, *PICTURE_MODELS, *TEXT_MODELS)
TOKENS, JUDGED, TIMINGS = 64, 8, 15
CLIP_SAMPLES = 3 * whisper.RATE

Arrays = dict[str, np.ndarray]


def raw_recordings(folder: Path) -> list[np.ndarray]:
    if not any(folder.glob("librivox/*.wav")):
        sys.exit(f"{folder} has no librivox/*.wav. Install Debian's pocketsphinx-testdata, or give it with --speech.")
    return [np.fromfile(path, "<i2") / 32768 for path in sorted(folder.rglob("*.raw"))]


def speech(folder: Path, work: Path, *, as_example: bool = False) -> tuple[Arrays, Arrays]:
    """Calibration is on half recorded and half spoken clips, or else on all that the example speaks."""
    recorded = [np.pad(clip, (0, whisper.SAMPLES - len(clip)))[None] for clip in raw_recordings(folder)]
    spoken = [whisper.read_windows(path) for path in whisper.spoken_calibration(work)]
    calibration = spoken if as_example else recorded + spoken[::2]
    judged = map(whisper.read_windows, sorted([*folder.glob("librivox/*.wav"), *folder.glob("cards/*.wav")]))
    return {"audio": np.concatenate(calibration).astype(np.float32)}, {"audio": np.concatenate(list(judged))}


def waveforms(folder: Path) -> tuple[Arrays, Arrays]:
    """Calibration is on spoken digits, commands and playing cards, and the judged clips are from a novel."""

    def clips(recordings: list[np.ndarray]) -> Arrays:
        pieces = [
            np.pad(each, (0, CLIP_SAMPLES))[start : start + CLIP_SAMPLES]
            for each in recordings
            for start in range(0, max(len(each) - CLIP_SAMPLES // 2, 1), CLIP_SAMPLES)
        ]
        return {"x": np.array([(each - each.mean()) / each.std() for each in pieces], np.float32)}

    def read(part: str) -> list[np.ndarray]:
        return [soundfile.read(path)[0] for path in sorted(folder.glob(f"{part}/*.wav"))]

    return clips(raw_recordings(folder) + read("cards")), clips(read("librivox"))


def photographs(folder: Path) -> tuple[Arrays, Arrays]:
    from PIL import Image

    paths = sorted(path for path in folder.glob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if len(paths) < 3 * JUDGED:
        sys.exit(f"{folder} has {len(paths)} JPEG files. Give a folder of {3 * JUDGED} or more with --photographs.")
    chosen = paths[:: len(paths) // (3 * JUDGED)][: 3 * JUDGED]
    pixels = np.stack([Image.open(path).convert("RGB").resize((224, 224)) for path in chosen]) / 255
    x = ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2).astype(np.float32)
    return {"x": np.delete(x, np.s_[::3], 0)}, {"x": x[::3]}


def texts(name: str) -> tuple[Arrays, Arrays]:
    """Sentences are padded where the model has a token for that, and otherwise run on."""
    from tokenizers import Tokenizer

    prose = " ".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    sentences = re.findall(r"[A-Z][\w ,']{60,}\.", " ".join(prose.split()))
    tokenizer = Tokenizer.from_pretrained(name)
    tokenizer.enable_truncation(TOKENS)
    if (padding := tokenizer.token_to_id("[PAD]")) is not None:
        tokenizer.enable_padding(length=TOKENS, pad_id=padding)
        rows = tokenizer.encode_batch(sentences[: 5 * JUDGED])
        arrays = {"ids": np.array([row.ids for row in rows]), "mask": np.array([row.attention_mask for row in rows])}
    else:
        tokenizer.no_truncation()
        arrays = {"ids": np.resize(tokenizer.encode(" ".join(sentences)).ids, (3 * JUDGED, TOKENS))}
    return {key: each[JUDGED:] for key, each in arrays.items()}, {key: each[:JUDGED] for key, each in arrays.items()}


def export(case: str, example: Arrays, path: Path) -> None:
    """Picture models go through PyTorch's older exporter, and the others through its newer one."""
    import onnx_ir as ir
    import torch
    from transformers import AutoModel, AutoModelForCTC, WhisperForConditionalGeneration

    if case == "whisper":
        return whisper.export(SPEECH_MODELS[case], "en", path.parent)
    if name := SPEECH_MODELS.get(case):
        return ir.save(whisper.export_encoder(WhisperForConditionalGeneration.from_pretrained(name), name), path)

    class FirstOutput(torch.nn.Module):
        """That is a speech recognizer's logits, and any other model's last hidden state."""

        def __init__(self) -> None:
            super().__init__()
            kind = AutoModelForCTC if case in WAVEFORM_MODELS else AutoModel
            self.model = kind.from_pretrained((WAVEFORM_MODELS | PICTURE_MODELS | TEXT_MODELS)[case])
            self.model.config.use_cache = False

        def forward(self, x: Any, mask: Any = None) -> Any:
            return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]

    inputs = tuple(torch.tensor(array[:1]) for array in example.values())
    names = {"input_names": list(example), "output_names": ["y"], "external_data": False, "verbose": False}
    torch.onnx.export(FirstOutput().eval(), inputs, path, dynamo=case not in PICTURE_MODELS, **names)


def each_sample(arrays: Arrays) -> list[Arrays]:
    return [dict(zip(arrays, (row[None] for row in rows), strict=True)) for rows in zip(*arrays.values(), strict=True)]


def apart(function: Callable[..., None], *arguments: Any) -> None:
    """Calls the function in a new process. This one must stay small, since a child starts with its peak of memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def compile_apart(model: Path, calibration: Arrays, folder: Path, flags: list[str]) -> str:
    np.savez(data := model.parent / "calibration.npz", **calibration)
    command = [sys.executable, "-m", "vaikit", "compile", model, "--arch", "KV260", "--calib", data, "-o", folder]
    _, status, usage = os.wait4(subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"Compiling {model} failed.")
    return f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU time and {usage.ru_maxrss / 2**20:.1f} GB"


class FreeDpu:
    """It gives again what the reference executor gave, so that the CPU works on real values."""

    cores = 1

    def __init__(self, real: Any) -> None:
        self._real, self._answers, self.tensors = real, dict[str, Arrays](), real.tensors

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        if subgraph not in self._answers:
            self._answers[subgraph] = self._real.run(subgraph, inputs)
        return self._answers[subgraph]


def times_in_turn(ours: Callable[[], Any], theirs: Callable[[], Any]) -> np.ndarray:
    """Returns a row of times for each. They are taken in turn, so that the machine's load meets both alike."""
    seconds: list[list[float]] = [[], []]
    for _ in range(1 + TIMINGS):
        for times, function in zip(seconds, (ours, theirs), strict=True):
            start = time.process_time()
            function()
            times.append(time.process_time() - start)
    return np.array(seconds)[:, 1:]


def cpu_macs(report: dict[str, Any]) -> tuple[int, int]:
    """Returns the CPU's MACs with weights, and those of two activations."""
    nodes = [node for part in report["subgraphs"] if part["device"] == "CPU" for node in part["nodes"]]
    attention = sum(node["macs"] for node in nodes if "MatMul of two computed tensors" in node["causes"])
    return sum(node["macs"] for node in nodes) - attention, attention


def word_changes(first: list[str], second: list[str]) -> int:
    """Returns the fewest words to insert, delete or replace."""
    row = list(range(len(second) + 1))
    for done, word in enumerate(first, 1):
        above, row = row, [done]
        for index, other in enumerate(second):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return row[-1]


def transcripts(exact: list[np.ndarray], found: list[np.ndarray], vocabulary: list[str]) -> Iterator[str]:
    """Words are compared without case or punctuation, as word error rates are."""
    pairs = [[whisper.text_of(tokens, vocabulary) for tokens in pair] for pair in zip(exact, found, strict=True)]
    words = [[re.findall(r"[\w']+", text.lower()) for text in pair] for pair in pairs]
    changed, total = sum(word_changes(*pair) for pair in words), sum(len(pair[0]) for pair in words)
    yield f"words that differ from float's: {changed} of {total}, {changed / total:.1%}"
    yield from (f"    float: {first}\n    int8:  {second}" for first, second in pairs if first != second)


def accuracy(exact: list[np.ndarray], found: list[np.ndarray]) -> str:
    energies = np.array([[np.square(a).sum(), np.square(a - b).sum()] for a, b in zip(exact, found, strict=True)])
    each, overall = 10 * np.log10(energies[:, 0] / energies[:, 1]), 10 * math.log10(np.divide(*energies.sum(0)))
    return f"SQNR of {len(each)} samples: {overall:.1f} dB, median {np.median(each):.1f}, worst {each.min():.1f}"


def outputs_on(executor: str, folder: Path, judged: Arrays) -> list[np.ndarray]:
    """On "vart", the folder's own run.py drives AMD's runtime, whose DPU is vaikit's simulator."""
    if executor != "vart":
        return [*next(iter(vaikit.load(folder, executor).run(judged).values()))[:, None]]
    np.savez(given := folder.parent / "judged.npz", **judged)
    command = [sys.executable, "-m", "tests.ship.vart_board", folder, given, "-o", made := folder.parent / "found.npz"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [*next(iter(np.load(made).values()))[:, None]]


def figures(model: Path, folder: Path, judged: Arrays, executors: list[str] | None) -> Iterator[str]:
    from vaikit.deployment.executors import ReferenceDpu
    from vaikit.xmodel import read_xmodel

    samples, session = each_sample(judged), open_session(model.read_bytes())
    exact, report = [session.run(None, feeds)[0] for feeds in samples], vaikit.load(folder, "float").report
    estimate = report["estimate"]
    yield f"estimated on a KV260: {estimate['total_ms']:.0f} ms, and {estimate['cpu_only_ms']:.0f} on its CPU alone"
    if exact[0].dtype.kind != "f":
        loops = [step for step in read_manifest(folder)["variants"][0]["steps"] if step["kind"] == "loop"]
        yield f"calls of the DPU in each iteration: {sum(step['kind'] == 'dpu' for step in nested_steps(loops))}"
        vocabulary = json.loads((model.parent / whisper.VOCABULARY).read_bytes())
        for executor in executors or ["sim", "vart"]:
            if executor == "vart" and not HAS_VART:
                yield "on vart: not run, since Debian's VART is not installed"
            else:
                yield f"on {executor}, " + "\n".join(
                    transcripts(exact, outputs_on(executor, folder, judged), vocabulary)
                )
        return
    for executor in executors or ["reference"]:
        yield f"on {executor}, {accuracy(exact, outputs_on(executor, folder, judged))}"
    # All that the CPU multiplies counts against the DPU's share, vaikit's own rotations too.
    ours, original = cpu_macs(report), cpu_macs(vaikit.inspect(model, "KV260", placement="cpu"))
    shares = 1 - ours[0] / original[0], 1 - sum(ours) / sum(original)
    yield f"MACs taken off the CPU: {shares[0]:.1%} of those with weights, {shares[1]:.1%} of all"
    free = runtime.open_deployment(folder, read_manifest(folder), lambda path: FreeDpu(ReferenceDpu(read_xmodel(path))))
    times = times_in_turn(lambda: free.run(samples[0]), lambda: session.run(None, samples[0]))
    (host, alone), ratios = np.median(times, 1) * 1000, np.divide(*times)
    yield (
        f"host time with a free DPU: {np.median(ratios):.2f} of float's, and {ratios.min():.2f} to {ratios.max():.2f} "
        f"in {TIMINGS} runs ({host:.0f} of {alone:.0f} ms)"
    )


def print_figures(model: Path, folder: Path, judged: Arrays, executors: list[str] | None) -> None:
    warnings.simplefilter("ignore", RangeWarning)  # Some clips are louder than any that calibration saw.
    for line in figures(model, folder, judged, executors):
        print(f"  {line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["encoder", "dinov2", "whisper"], help=", ".join(CASES))
    parser.add_argument("--photographs", type=Path, default=Path("imagenet-sample-images"))
    parser.add_argument("--speech", type=Path, default=Path("/usr/share/pocketsphinx/test/data"))
    parser.add_argument("--attention", nargs="+", choices=("cpu", "dpu"), help="default: both, but cpu for whisper")
    parser.add_argument(
        "--on", nargs="+", choices=("reference", "sim", "vart"), help="default: sim and vart for whisper"
    )
    parser.add_argument("--work", type=Path, default=Path("build/transformers"))
    arguments = parser.parse_args()
    for case in arguments.cases:
        if case not in CASES:
            parser.error(f"{case!r} is no case. Choose from: {', '.join(CASES)}.")
        (work := arguments.work / case).mkdir(parents=True, exist_ok=True)
        if case in PICTURE_MODELS:
            calibration, judged = photographs(arguments.photographs)
        elif case in WAVEFORM_MODELS:
            calibration, judged = waveforms(arguments.speech)
        elif case in TEXT_MODELS:
            calibration, judged = texts(TEXT_MODELS[case])
        else:
            calibration, judged = speech(arguments.speech, work, as_example=case == "whisper")
        if not (model := work / f"{case}.onnx").exists():
            apart(export, case, judged, model)
        for attention in arguments.attention or (["cpu"] if case == "whisper" else ["cpu", "dpu"]):
            print(f"{case}, with attention on the {attention.upper()}", flush=True)
            print(
                "  compiled in",
                compile_apart(model, calibration, work / attention, ["--attention", attention]),
                flush=True,
            )
            apart(print_figures, model, work / attention, judged, arguments.on)


if __name__ == "__main__":
    main()
