"""The cuDNN backend: a problem becomes a graph description, which the extension runs."""
