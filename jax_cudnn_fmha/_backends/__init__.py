"""The code that computes attention. Each backend's `offer` module is all that others see of it."""
