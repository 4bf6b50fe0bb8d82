"""Forward passes that are captured once as CUDA graphs, and then replayed without Python."""
