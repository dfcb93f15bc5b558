"""Which adapters a call needs: a pure function of the problem, the GPU and cuDNN's version."""
