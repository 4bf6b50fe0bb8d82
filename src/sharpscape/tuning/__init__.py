"""The learning rate range test, and the search for a recipe."""
