"""Statistics, figures and the page of a report, made from stored results and never from a model."""
