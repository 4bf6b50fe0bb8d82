"""The types of the options that modify a loss. Commands import this module, so it must not import torch."""

from typing import Literal

BatchNormMode = Literal["running", "batch"]
LogitNormalization = bool | Literal["l2"]
