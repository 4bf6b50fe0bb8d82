"""ε-sharpness over random planes."""
