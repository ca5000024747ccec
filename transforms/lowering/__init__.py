"""These rules turn each standard ONNX operator into DPU operators, of any size."""

from vaikit.transforms.lowering import activations, arithmetic, convolutions, movement, pools, products, resizing

RULES = (
    *convolutions.RULES,
    *products.RULES,
    *arithmetic.RULES,
    *activations.RULES,
    *pools.RULES,
    *movement.RULES,
    *resizing.RULES,
)
