"""Times the workloads beside the installed peers: `python -m benchmarks`."""
