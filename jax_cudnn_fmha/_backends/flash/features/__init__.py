"""What several kernels take: tokens, masks, a bias and modifiers."""
