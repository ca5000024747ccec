"""vaikit's graph form: ONNX, through onnx-ir, with a few NHWC operators of its own for what the DPU can run."""
