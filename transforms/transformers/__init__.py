"""These rewrites let a trained transformer survive int8. All are exact in float. docs/transformers.md explains them.

They work on a simplified model, before it is lowered. Which nodes they add depends on the graph alone, and data only
sets those nodes' constants.
"""
