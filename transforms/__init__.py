"""These rules rewrite standard ONNX, so that all the DPU can run is a DPU operator within the target's limits."""
