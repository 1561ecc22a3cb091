"""What reuse is worth on public conversations: `python -m benchmarks.workloads FOLDER`."""
