"""Adapters that several backends use."""
