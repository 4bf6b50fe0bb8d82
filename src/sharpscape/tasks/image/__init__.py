"""Image classification as a study's task."""
