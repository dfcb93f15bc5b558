"""The public calls: each reduces its arguments to one config and one set of operands."""
