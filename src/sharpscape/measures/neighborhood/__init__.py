"""The rise in loss within a neighborhood of the weights: adaptive sharpness and Keskar's sharpness."""
