"""Times arcray beside the baseline. Run `python -m benchmarks` in a checkout."""
