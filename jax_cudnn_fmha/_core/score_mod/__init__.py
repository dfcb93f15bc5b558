"""Score modifiers: from a Python function to a jaxpr, and from there to cuDNN's pointwise steps."""
