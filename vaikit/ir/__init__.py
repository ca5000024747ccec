"""vaikit's graph form is ONNX, through onnx-ir, with a few NHWC operators of its own for what the DPU can run."""
