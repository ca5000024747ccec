"""This is the host's part of the cost model. docs/placement.md gives each rate's source and its uncertainty."""

from dataclasses import dataclass, replace

# onnxruntime spreads these kinds of work over the cores. The others are bound by memory, or use one core.
_SPREAD_OVER_CORES = (
    *("conv_mac_ns", "matmul_mac_ns", "depthwise_mac_ns", "unfold_ns", "pool_tap_ns"),
    *("curve_ns", "function_ns", "softmax_ns", "normalization_ns", "interpolation_ns", "gather_ns"),
)


@dataclass(frozen=True)
class HostCosts:
    """The defaults are for onnxruntime on four Cortex-A53 cores at 1.2 GHz. `vaikit probe` measures a real board."""

    call_ms: float = 0.26
    """Every call of the DPU takes this long, besides the DPU's own time."""
    call_ms_per_mb: float = 0.70
    """A call takes this much longer for each MB of its int8 inputs and outputs."""
    quantize_ns: float = 5.0
    """Each float value that enters the DPU takes this long to convert."""
    dequantize_ns: float = 2.5
    """Each value that leaves the DPU takes this long to convert."""

    step_ns: float = 100_000
    """The runtime takes this long to start each subgraph."""
    node_ns: float = 8_000
    """onnxruntime takes this long to start each node, as a mean over common operators."""
    iteration_ns: float = 25_000
    """onnxruntime takes this long to start each iteration of a loop."""

    conv_mac_ns: float = 0.15
    matmul_mac_ns: float = 0.14
    depthwise_mac_ns: float = 0.8
    unfold_ns: float = 2.5
    """A convolution with few outputs is bound by gathering its windows, at this cost for each value."""
    weight_ns: float = 1.3
    """A product with few rows is bound by reading its weights from DDR, at this cost for each."""
    stream_ns: float = 1.3
    """Simple element-wise work and copies take this long for each value that they read or write."""
    memory_ns: float = 1.3
    """No operator is faster than this for each value, once its tensors outgrow the caches."""

    # Each of these is the time for one value.
    transpose_ns: float = 8.0
    shuffle_ns: float = 40.0
    """A transpose that moves several axes copies value by value."""
    reduction_ns: float = 1.5
    curve_ns: float = 3.0
    """Sigmoid, tanh, erf, exp and log have vector kernels."""
    function_ns: float = 60.0
    """Other functions, such as powers and sines, have none."""
    softmax_ns: float = 4.0
    normalization_ns: float = 4.0
    interpolation_ns: float = 18.0
    gather_ns: float = 50.0
    """This is for values that are looked up or sorted one by one."""
    pool_tap_ns: float = 0.8
    fft_mac_ns: float = 20.0

    def on_cores(self, cores: int) -> "HostCosts":
        """Returns the rates of a board that has this many cores in place of four."""
        return replace(self, **{rate: getattr(self, rate) * 4 / cores for rate in _SPREAD_OVER_CORES})

    @property
    def entering_ns(self) -> float:
        """Each value that crosses to the DPU takes this long to be quantized, and to be copied as a byte."""
        return self.quantize_ns + self.call_ms_per_mb  # A millisecond a megabyte is a nanosecond a byte.

    @property
    def leaving_ns(self) -> float:
        return self.dequantize_ns + self.call_ms_per_mb

    def call_milliseconds(self, moved_bytes: int) -> float:
        """Returns the host's time for one call whose inputs and outputs have this many bytes in all."""
        return self.call_ms + self.call_ms_per_mb * moved_bytes / 1e6
