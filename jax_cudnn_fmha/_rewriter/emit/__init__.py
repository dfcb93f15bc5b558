"""Traces the rewritten function, with a fused call in the place of each matched site."""
