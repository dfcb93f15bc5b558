"""What each kernel is compiled for. Batch, heads, lengths and the band are run-time arguments."""
