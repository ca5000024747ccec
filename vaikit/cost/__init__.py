"""This package prices a graph's nodes by the target's cost model, with no code generated."""
