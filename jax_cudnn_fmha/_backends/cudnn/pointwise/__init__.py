"""Score modifiers as cuDNN's pointwise steps."""
