"""The files of a dataset and their fields, from tables, patterns and directories."""
