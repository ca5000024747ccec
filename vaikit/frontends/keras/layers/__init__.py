"""Each built-in layer has a handler, in a file for each family. Importing a file registers its handlers."""

from vaikit.frontends.keras.call import HANDLERS
from vaikit.frontends.keras.layers import (  # noqa: F401
    activations,
    applications,
    attention,
    convolution,
    core,
    indexing,
    merging,
    normalization,
    operations,
    pooling,
    products,
    quantized,
    recurrent,
    reshaping,
    wrappers,
)

__all__ = ["HANDLERS"]
