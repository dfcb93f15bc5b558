"""Context parallelism: attention over a sequence that is split along a mesh axis."""
