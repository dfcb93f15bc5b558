"""For each kernel, what it is compiled for and the arguments of its launch."""
