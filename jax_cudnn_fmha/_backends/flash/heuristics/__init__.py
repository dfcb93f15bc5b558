"""Which kernels run a pass, and with which tiles and stages."""
