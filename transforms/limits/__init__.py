"""These rules split a DPU operator beyond the hardware's limits into several within them."""

from vaikit.transforms.limits import channels, kernels, windows

# On each node the first rule that applies fires, so the cheaper ways come first.
POOL_RULES = (
    windows.pool_columns_then_rows,
    windows.pool_in_blocks,
    windows.turn_tall_window,
    windows.sliding_long_pool,
)
RULES = (
    channels.split_groups,
    windows.separate_dilation_and_stride,
    windows.dilation_into_rows,
    windows.turn_tall_window,
    kernels.stride_into_channels,
    kernels.stride_out_of_channels,
    kernels.transposed_as_forward,
    kernels.neighbours_into_channels,
    kernels.taps_into_channels,
    kernels.split_kernel,
    windows.pad_separately,
    windows.stride_separately,
    channels.channels_into_columns,
    channels.split_channels,
)
