"""Studies: the study file, its runs, and their execution."""
