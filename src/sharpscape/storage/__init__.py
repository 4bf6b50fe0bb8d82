"""File formats: atomic files, versioned records, hashes, checkpoints and tables."""
