"""Lists of clips with their fields, from directories, patterns and tables."""
