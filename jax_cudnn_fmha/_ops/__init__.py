"""What makes attention compose with jit, grad, vmap and sharding."""
