"""Analyses of ONNX graphs: types, shapes and constants in `shapes`, and independence of samples in `batches`."""
