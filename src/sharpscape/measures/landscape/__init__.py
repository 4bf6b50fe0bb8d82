"""Loss surfaces and their figures."""
