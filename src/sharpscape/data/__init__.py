"""Random access to examples of any modality, and samples of them."""
