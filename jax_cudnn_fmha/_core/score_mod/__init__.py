"""Score modifiers: from a Python function to a jaxpr, and its values on a grid of scores."""
