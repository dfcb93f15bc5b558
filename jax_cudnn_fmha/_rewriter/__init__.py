"""Finds attention in a function's jaxpr, and replaces it by the fused call."""
