"""Opens onnxruntime sessions, for the runtime and for the compiler alike."""

from __future__ import annotations

import contextlib
from typing import Any

from .messages import require


def open_session(model: bytes, *, optimize: bool = True) -> Any:
    """Opens a serialized ONNX model. Without `optimize`, it runs as written, on one thread and with no arena."""
    onnxruntime = require("onnxruntime", "This model's CPU subgraph", "Install it with `pip3 install onnxruntime`.")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Idle threads that spin would take the CPU from the other subgraphs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Fusing those would change the results.
    arguments = model, options, ["CPUExecutionProvider"]
    if optimize:
        # The skipped pass moves a Resize to channels last, where a bicubic one fails once it runs. The other passes
        # refuse some valid graphs, such as a Transpose before a linear Resize, which then run unoptimized.
        skipped = ["TransposeOptimizer_CPUExecutionProvider"]
        with contextlib.suppress(Exception):
            return onnxruntime.InferenceSession(*arguments, enable_fallback=False, disabled_optimizers=skipped)
    else:
        options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(*arguments, enable_fallback=False)
