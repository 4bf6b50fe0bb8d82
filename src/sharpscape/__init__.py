"""Measure the sharpness of a PyTorch model's minimum, and test whether it predicts accuracy on unseen data.

Measure with `sharpness`, `compare`, `landscape` and `hessian`. Find hyperparameters with `range_test` and
`tune`, and use them with `train` or `Recipe.build`. `analyze` tests a table's measures against a target.
The `sharpscape` command runs whole studies.

    result = sharpscape.sharpness(model, data)  # data: (inputs, targets), a Dataset or a DataLoader
    print(result.value, result.interval)
"""

import random
from importlib.metadata import version
from typing import Any

import lazy_loader

__version__ = version(__name__)

# The names of __init__.pyi, each imported on first use, so that `sharpscape --help` does not import torch.
_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    # Importing rich draws a random number, which would change a training run that is in progress.
    state = random.getstate()
    try:
        return _import_attribute(name)
    finally:
        random.setstate(state)
