"""Rules build with layouts, NHWC mappings and small compositions of DPU operators. No rule lives here."""
