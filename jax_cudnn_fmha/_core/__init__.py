"""What all layers share: the problem, its masks, errors, and helpers for jaxprs."""
