"""Speed and coverage, measured. Run `python -m benchmarks --help`; docs/benchmarks.md has the results."""
