"""The flash backend: kernels of our own, specialised by generated code and compiled by NVRTC."""
