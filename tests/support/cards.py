"""GPUs to choose and compile kernels for, which need not be there."""

from jax_cudnn_fmha._runtime.gpus import Gpu

H100 = Gpu("NVIDIA H100", sm=90, sms=132, cuda=13, ordinal=0)
A100 = Gpu("NVIDIA A100", sm=80, sms=108, cuda=13, ordinal=0)
# Ampere's two kinds, Ada, and Blackwell's two kinds.
OTHER_SMS = 80, 86, 89, 100, 120
