"""These passes keep what a quantized source prescribes, so that it compiles with no data.

`roundings` turns the file's roundings into FixPoint nodes before the other rules run. After them, `fix_points` pins the
DPU's tensors to those positions, `ranges` gives the tensors that the rules added theirs, and `shifts` mends any pins
that the DPU's shifters cannot bridge.
"""
