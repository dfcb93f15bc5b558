"""Which thread block computes which tiles, and in what order."""
