"""Rules that split a DPU operator beyond the hardware's limits into several within them."""
