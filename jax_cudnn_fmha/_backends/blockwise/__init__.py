"""The backend in plain JAX."""
