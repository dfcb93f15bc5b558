"""Turns the jaxpr of a modifier into scalar C++."""
