"""Runs flash's portable kernels on the CPU, from their real sources and launch descriptions.

The host's compiler builds a kernel as C++. cuda.h stands in for CUDA's built-ins, and ptx/sm80.cuh
for the one header of the portable kernels that holds PTX. runtime/ runs each thread as a fiber.

A launch raises on a deadlock, and on an access that is misaligned or just outside its buffer.
Outputs, workspaces and shared memory start as NaN, and an asynchronous copy lands only at its
wait. Blocks run one after another, so a race between blocks does not show.
"""
