"""Handlers write TensorFlow's operators with plainer, real-valued ones. Importing a module registers its own."""

from vaikit.frontends.tensorflow.operators import (  # noqa: F401
    arithmetic,
    audio,
    basics,
    complex_numbers,
    convolutions,
    fourier,
    indexing,
    layers,
    lists,
    segments,
    sparse,
    vision,
)
