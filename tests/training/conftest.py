import pytest


@pytest.fixture
def splits(images):
    """Training data of 200 examples, and validation data of 100."""
    inputs, targets = images
    return (inputs[:200], targets[:200]), (inputs[200:300], targets[200:300])
