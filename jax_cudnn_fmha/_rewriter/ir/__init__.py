"""What the rewriter reasons about: a jaxpr as a graph, its axes, and elementwise expressions."""
