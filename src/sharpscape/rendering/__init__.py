"""Figure style and HTML pages."""
