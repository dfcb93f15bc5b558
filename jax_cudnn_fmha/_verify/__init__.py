"""`python -m jax_cudnn_fmha --verify`, with which users prove the kernels on their own GPU."""
