"""For each kernel, its program and the arguments of its launch."""
