"""Trains a small speech recogniser, compiles it for a ZCU104, and runs it on the simulator.

    python examples/speech.py [FOLDER]

The model has all that DPU tools usually refuse: an STFT, attention, and a greedy decoder in a while loop. Its
"speech" is a telephone keypad's tones in noise, so that it needs no data set and learns in under a minute.
"""

import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
import tf_keras as keras

import vaikit

RATE = 8000
TONE_SAMPLES = 1024
MOST_KEYS = 6
SAMPLES = MOST_KEYS * TONE_SAMPLES
KEYS = "123456789*0#"
END = len(KEYS)
ROW_HERTZ, COLUMN_HERTZ = np.array([697, 770, 852, 941]), np.array([1209, 1336, 1477])
WIDTH = 32
FRAMES = 12
TRAINING_STEPS = 300


def dial(count, random):
    """Recordings of two to six keys, and their tokens, which are filled up with END."""
    keys = random.integers(END, size=(count, MOST_KEYS))
    is_pressed = np.arange(MOST_KEYS) < random.integers(2, MOST_KEYS + 1, (count, 1))
    turns = 2 * np.pi * np.arange(TONE_SAMPLES) / RATE
    tones = np.sin(ROW_HERTZ[keys // 3, None] * turns) + np.sin(COLUMN_HERTZ[keys % 3, None] * turns)
    loudness = random.uniform(0.1, 0.4, keys.shape) * is_pressed
    audio = (tones * loudness[..., None]).reshape(count, SAMPLES) + random.normal(0, 0.1, (count, SAMPLES))
    return audio.astype(np.float32), np.where(is_pressed, keys, END).astype(np.int32)


def attend(queries, keys, values):
    return tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True) / WIDTH**0.5) @ values


class Recogniser(tf.Module):
    def __init__(self):
        super().__init__()
        layers = keras.layers
        self.convolutions = [
            layers.Conv1D(WIDTH, 3, strides=2, padding="same", activation="relu", name=f"conv_{index}")
            for index in (1, 2)
        ]
        self.self_attention = [layers.Dense(WIDTH, name=f"encoder_{role}") for role in ("query", "key", "value")]
        self.cross_attention = [layers.Dense(WIDTH, name=f"decoder_{role}") for role in ("key", "value")]
        self.last_token = layers.Embedding(END + 1, WIDTH, name="last_token")
        self.classifier = layers.Dense(END + 1, name="classifier")
        self.frame_codes = tf.Variable(tf.random.normal([FRAMES, WIDTH]))
        self.step_codes = tf.Variable(tf.random.normal([MOST_KEYS, WIDTH]))

    def encode(self, audio):
        spectra = tf.signal.stft(audio, frame_length=256, frame_step=128)
        x = tf.math.log1p(tf.abs(spectra[..., :64]))
        for convolution in self.convolutions:
            x = convolution(x)
        x += self.frame_codes
        return x + attend(*(projection(x) for projection in self.self_attention))

    def predict(self, encoded, last_tokens, steps):
        # The two projections of `encoded` are the same in every step, so vaikit moves them out of the loop.
        queries = self.last_token(last_tokens) + tf.gather(self.step_codes, steps)
        return self.classifier(attend(queries, *(projection(encoded) for projection in self.cross_attention)))

    @tf.function(input_signature=[tf.TensorSpec([None, SAMPLES], name="audio")])
    def transcribe(self, audio):
        encoded = self.encode(audio)
        tokens = tf.fill([tf.shape(audio)[0], 1], END)
        ended = tf.zeros_like(tokens, tf.bool)
        for step in tf.range(MOST_KEYS):
            tf.autograph.experimental.set_loop_options(shape_invariants=[(tokens, tf.TensorShape([None, None]))])
            best = tf.argmax(self.predict(encoded, tokens[:, -1, None], step[None]), -1, tf.int32)
            tokens = tf.concat([tokens, tf.where(ended, END, best)], 1)
            ended |= best == END
            if tf.reduce_all(ended):
                break
        return {"tokens": tf.pad(tokens, [[0, 0], [0, MOST_KEYS]], constant_values=END)[:, 1 : MOST_KEYS + 1]}


def train(model, random):
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-2, TRAINING_STEPS))

    @tf.function
    def learn(audio, tokens):
        last_tokens = tf.pad(tokens[:, :-1], [[0, 0], [1, 0]], constant_values=END)
        with tf.GradientTape() as tape:
            scores = model.predict(model.encode(audio), last_tokens, tf.range(MOST_KEYS))
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tokens, scores))
        optimizer.minimize(loss, tape.watched_variables(), tape)

    for _ in range(TRAINING_STEPS):
        learn(*dial(32, random))


def text(tokens):
    return "".join(KEYS[token] for token in tokens if token != END)


def main(folder):
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    print("Training the recogniser in TensorFlow...", flush=True)
    model = Recogniser()
    train(model, random)
    saved, calibration, output = folder / "saved_model", folder / "calibration.npy", folder / "deployment"
    tf.saved_model.save(model, str(saved), signatures=model.transcribe)
    np.save(calibration, dial(64, random)[0])

    arguments = [
        "compile",
        str(saved),
        "--arch",
        "ZCU104",
        "--calib",
        str(calibration),
        "-n",
        "speech",
        "-o",
        str(output),
    ]
    print("\n$ vaikit", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "vaikit", *arguments], check=True)

    audio, dialled = dial(8, random)
    in_float = model.transcribe(audio)["tokens"].numpy()
    on_simulator = vaikit.load(output).run({"audio": audio})["tokens"]
    print(f"\n{'Dialled':<12}{'TensorFlow':<12}Simulated DPU and CPU")
    for row in zip(dialled, in_float, on_simulator, strict=True):
        print("".join(f"{text(tokens):<12}" for tokens in row).rstrip())
    print(f"\nThe report is {output / 'report.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/speech"))
