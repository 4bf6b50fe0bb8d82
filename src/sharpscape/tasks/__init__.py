"""What a study trains and evaluates."""
