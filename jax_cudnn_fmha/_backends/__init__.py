"""The code that computes attention."""
