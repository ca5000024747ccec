"""What rules build with: layouts, frames and small compositions of DPU operators. No rule lives here."""
