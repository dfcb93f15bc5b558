"""What makes attention compose with jit, grad and vmap."""
