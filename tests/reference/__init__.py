"""Independent reference implementations and harnesses, shared by the tests and the benchmarks."""
