"""The extension, the GPU, and the compiler of our own kernels."""
