"""Finds the attention sites in a graph, and decides at trace time how each is fused."""
