"""A study whose data, and optionally its model, loss and metric, come from a user's function."""
