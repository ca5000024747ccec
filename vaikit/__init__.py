"""Compile neural networks to machine code for AMD's DPUCZDX8G."""
