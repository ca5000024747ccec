"""onnxruntime, set up for running a model once or twice rather than fast."""

from typing import Any

import onnx


def plain_session(model: onnx.ModelProto | bytes) -> Any:
    """One thread, no log and no optimizer, which would change the results of quantized graphs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    content = model if isinstance(model, bytes) else model.SerializeToString()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"], enable_fallback=False)
