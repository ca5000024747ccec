"""Exports OpenAI's Whisper, compiles it, and transcribes WAV files on the simulator.

    python examples/whisper.py speech.wav... [--calib other.wav...] [--arch KV260] [--attention dpu]

The exported model takes 30 seconds of audio and gives tokens: it holds the STFT, the encoder, and a greedy decoder as
an ONNX Loop with a key-value cache. Exporting needs `pip install '.[torch]' transformers`. The deployment does
not. Copy this file, vocabulary.json and the folder `deployment` from the output folder to the board, where
`python3 whisper.py speech.wav` needs soundfile and what run.py needs, and soxr for a rate other than 16 kHz.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

RATE = 16000
SAMPLES = 30 * RATE
MOST_TOKENS = 224
VOCABULARY = "vocabulary.json"

# With no --calib, espeak-ng speaks these, each in a voice of its own.
CALIBRATION_SPEECH = {
    "en-us": "The quick brown fox jumps over the lazy dog, and then it runs away into the forest.",
    "en-gb+f3": "Please bring six spoons, five thick slabs of blue cheese, and maybe a snack for her brother.",
    "en-us+f2": "It was a bright cold day in April, and nobody knew what the weather would bring.",
    "en-gb": "How many people were waiting at the station when the last train arrived?",
    "en-us+m3": "Turn left.",
    "en-gb+f4": "Thirty three, forty eight, nineteen, zero.",
    "en-us+m7": "The engineers measured the bridge twice. Although the drawings were old, every number was right, "
    "so they packed their tools, thanked the mayor, and drove home through the hills before the storm.",
    "en-us+f5": "Good morning! Would you like some coffee?",
}


# Exporting, on the host


def encoder_module(whisper: Any, name: str) -> Any:
    """Returns a module that takes audio through Whisper's log-mel front end and its encoder."""
    import torch
    from transformers import WhisperFeatureExtractor

    features = WhisperFeatureExtractor.from_pretrained(name)

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = whisper.model.encoder
            self.register_buffer("window", torch.hann_window(features.n_fft))
            self.register_buffer("filters", torch.tensor(features.mel_filters, dtype=torch.float32))

        def forward(self, audio: Any) -> Any:
            spectra = torch.stft(audio, features.n_fft, features.hop_length, window=self.window, return_complex=True)
            parts = torch.view_as_real(spectra).transpose(1, 2)[:, :-1]
            power = parts[..., 0] ** 2 + parts[..., 1] ** 2
            mel = (power @ self.filters).clamp(min=1e-10).log10()
            mel = torch.maximum(mel, mel.amax((1, 2), keepdim=True) - 8)
            return self.encoder(((mel + 4) / 4).transpose(1, 2)).last_hidden_state

    return Encoder().eval()


def step_module(whisper: Any, prompt: Sequence[int]) -> Any:
    """Returns one step of greedy decoding, which reads the token at `position` and writes the next."""
    import torch

    decoder, settings = whisper.model.decoder, whisper.generation_config
    # The first word of a transcript has a longer list of forbidden tokens than the others.
    forbidden = torch.zeros(2, whisper.config.vocab_size)
    forbidden[:, [*settings.suppress_tokens, *range(settings.eos_token_id + 1, whisper.config.vocab_size)]] = -1e4
    forbidden[1, settings.begin_suppress_tokens] = -1e4

    def heads(attention: Any, x: Any) -> Any:
        return x.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)

    def attend(attention: Any, x: Any, keys: Any, values: Any) -> Any:
        scores = heads(attention, attention.q_proj(x) * attention.scaling) @ keys.mT
        return attention.out_proj((scores.softmax(-1) @ values).transpose(1, 2).flatten(2))

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.decoder, self.projection = decoder, whisper.proj_out
            self.register_buffer("forbidden", forbidden)

        def forward(self, position: Any, encoded: Any, tokens: Any, cache: list[Any]) -> Any:
            position, grown = position[None], []
            x = decoder.embed_tokens(tokens[:, position]) + decoder.embed_positions.weight[position]
            for index, layer in enumerate(decoder.layers):
                own, cross, normal = layer.self_attn, layer.encoder_attn, layer.self_attn_layer_norm(x)
                keys = torch.cat([cache[2 * index], heads(own, own.k_proj(normal))], 2)
                values = torch.cat([cache[2 * index + 1], heads(own, own.v_proj(normal))], 2)
                grown += [keys, values]
                x = x + attend(own, normal, keys, values)
                # These two projections are the same in every step, so vaikit moves them out of the loop.
                keys, values = heads(cross, cross.k_proj(encoded)), heads(cross, cross.v_proj(encoded))
                x = x + attend(cross, layer.encoder_attn_layer_norm(x), keys, values)
                x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
            scores = self.projection(decoder.layer_norm(x)) + self.forbidden[(position == len(prompt) - 1).long()]
            token = torch.where(position < len(prompt) - 1, tokens[:, position + 1], scores.argmax(-1))
            tokens = torch.where(torch.arange(MOST_TOKENS) == position + 1, token, tokens)
            return (token != settings.eos_token_id)[0, 0], tokens, *grown

    return Step().eval()


def export_encoder(whisper: Any, name: str) -> Any:
    import torch

    arguments = {"input_names": ["audio"], "output_names": ["encoded"], "verbose": False}
    return torch.onnx.export(encoder_module(whisper, name), (torch.zeros(1, SAMPLES),), **arguments).model


def append_decoder(model: Any, whisper: Any, prompt: Sequence[int]) -> None:
    """Makes the exported step the body of a Loop that reads the encoder's output."""
    import onnx_ir as ir
    import torch

    config, graph = whisper.config, model.graph
    heads, caches = config.decoder_attention_heads, 2 * config.decoder_layers
    start = np.full((1, MOST_TOKENS), config.eos_token_id)
    start[0, : len(prompt)] = prompt
    example = (
        torch.tensor(2),
        torch.zeros(1, config.max_source_positions, config.d_model),
        torch.tensor(start),
        [torch.zeros(1, heads, 2, config.d_model // heads) for _ in range(caches)],
    )
    growing = (None, None, None, [{2: torch.export.Dim.DYNAMIC}] * caches)
    body = torch.onnx.export(step_module(whisper, prompt), example, dynamic_shapes=growing, verbose=False).model.graph
    for item in (
        *body,
        *body.inputs,
        *list(body.initializers.values()),
        *(out for node in body for out in node.outputs),
    ):
        item.name = f"decoder/{item.name}"
    body.inputs[1].replace_all_uses_with(graph.outputs[0])
    body.inputs[1] = ir.val("going", ir.DataType.BOOL, [])

    empty = np.zeros((1, heads, 0, config.d_model // heads), np.float32)
    arrays = {"most_steps": np.array(MOST_TOKENS - 1), "begin": np.array(True), "prompt": start, "no_cache": empty}
    constants = [ir.val(key, const_value=ir.tensor(array, name=key)) for key, array in arrays.items()]
    for constant in constants:
        graph.register_initializer(constant)
    inputs = [*constants, *constants[-1:] * (caches - 1)]
    loop = ir.node("Loop", inputs, {"body": body}, num_outputs=1 + caches, name="decoder")
    graph.append(loop)
    graph.outputs[0] = tokens = loop.outputs[0]
    tokens.name, tokens.dtype, tokens.shape = "tokens", ir.DataType.INT64, ir.Shape(start.shape)


def export(name: str, language: str, folder: Path) -> None:
    """Writes whisper.onnx, and the bytes that each token stands for."""
    import onnx_ir as ir
    from transformers import WhisperForConditionalGeneration, WhisperTokenizer
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    whisper = WhisperForConditionalGeneration.from_pretrained(name).eval()
    tokenizer = WhisperTokenizer.from_pretrained(name, language=language, task="transcribe")
    model = export_encoder(whisper, name)
    append_decoder(model, whisper, tokenizer.prefix_tokens)
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    words = tokenizer.convert_ids_to_tokens(range(tokenizer.eos_token_id))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / VOCABULARY).write_text(json.dumps([bytes(byte_of[char] for char in word).hex() for word in words]))
    partial = folder / "partial.onnx"
    ir.save(model, partial)
    partial.replace(folder / "whisper.onnx")


def spoken_calibration(folder: Path) -> list[Path]:
    if shutil.which("espeak-ng") is None:
        sys.exit("Calibration needs speech. Give a few recordings with --calib, or install espeak-ng.")
    paths = [folder / f"{voice}.wav" for voice in CALIBRATION_SPEECH]
    for path, (voice, text) in zip(paths, CALIBRATION_SPEECH.items()):  # noqa: B905  (The board has Python 3.9.)
        subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", str(path), text], check=True)
    return paths


def build(arguments: argparse.Namespace) -> Any:
    """Exports the model unless that is done, compiles it, and opens the deployment."""
    import vaikit

    exported = arguments.output / f"{arguments.model.replace('/', '_')}_{arguments.language}"
    deployment = arguments.output / "deployment"
    with tempfile.TemporaryDirectory() as scratch:
        calibration = Path(scratch, "calibration.npy")
        clips = arguments.calib or spoken_calibration(Path(scratch))
        np.save(calibration, np.concatenate([read_windows(path) for path in clips]))
        if not (exported / "whisper.onnx").exists():
            print(f"Exporting {arguments.model}...", flush=True)
            export(arguments.model, arguments.language, exported)
        flags = ["--arch", arguments.arch, "--attention", arguments.attention, "--calib", calibration, "-o", deployment]
        if subprocess.run([sys.executable, "-m", "vaikit", "compile", exported / "whisper.onnx", *flags]).returncode:
            sys.exit(1)
    # These two lie beside the deployment, since vaikit does not replace a folder that holds other files than its own.
    shutil.copy(exported / VOCABULARY, arguments.output)
    if arguments.output.resolve() != Path(__file__).resolve().parent:
        shutil.copy(__file__, arguments.output)
    return vaikit.load(deployment, arguments.on)


# Transcribing, on the host or the board


def read_windows(path: Path) -> np.ndarray:
    """Reads a recording as rows of 30 seconds at 16 kHz, the last filled up with silence."""
    import soundfile

    try:
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        sys.exit(f"{error} Give a WAV or FLAC file.")
    audio = channels.mean(1)
    if rate != RATE:
        import soxr

        audio = soxr.resample(audio, rate, RATE)
    if not audio.size:
        sys.exit(f"{path} holds no sound.")
    return np.pad(audio, (0, -len(audio) % SAMPLES)).reshape(-1, SAMPLES)


def text_of(tokens: np.ndarray, vocabulary: Sequence[str]) -> str:
    """Special tokens, such as the prompt and the end, come after the vocabulary."""
    pieces = (vocabulary[token] for token in tokens.ravel() if token < len(vocabulary))
    return bytes.fromhex("".join(pieces)).decode(errors="replace").strip()


def main() -> None:
    here = Path(__file__).parent
    is_deployed = (here / VOCABULARY).exists()
    parser = argparse.ArgumentParser(description="Transcribe speech with Whisper on the DPU.")
    parser.add_argument("recordings", nargs="+", type=Path, metavar="WAV")
    if not is_deployed:
        parser.add_argument("--calib", nargs="+", type=Path, metavar="WAV", help="other recordings, to calibrate on")
        parser.add_argument("--arch", default="KV260")
        parser.add_argument("--attention", choices=("cpu", "dpu"), default="cpu")
        parser.add_argument("--model", default="openai/whisper-tiny")
        parser.add_argument("--language", default="en")
        parser.add_argument("--on", choices=("sim", "reference", "float"), default="sim")
        parser.add_argument("-o", "--output", type=Path, default=Path("build/whisper"))
    arguments = parser.parse_args()
    recordings = [(path, read_windows(path)) for path in arguments.recordings]
    if is_deployed:
        sys.path.insert(0, str(here / "deployment"))
        from run import load

        model = load()
    else:
        model = build(arguments)
    vocabulary = json.loads((Path(model.folder).parent / VOCABULARY).read_bytes())
    for path, windows in recordings:
        texts = (text_of(model.run({"audio": window[None]})["tokens"], vocabulary) for window in windows)
        print(f"{path}: {' '.join(texts)}", flush=True)


if __name__ == "__main__":
    main()
