"""A complete plug-in measure in one file. test_registry.py adds its one line to the registry."""

import torch
from pydantic import Field
from torch.nn.utils import parameters_to_vector

from sharpscape.core.validation import PositiveInteger
from sharpscape.measures.base import Column, Measure, MeasureContext
from sharpscape.storage.serialization import Record


class DistanceMeasure(Measure):
    """The distance of the trained weights from the initial weights, divided by the number of epochs."""

    name = "distance"

    order: PositiveInteger = Field(default=2, description="Order of the norm.")

    def compute(self, context: MeasureContext) -> Record:
        trained_weights = parameters_to_vector(context.model.parameters())
        initial_weights = parameters_to_vector(context.build_initial_model().parameters())
        distance = torch.dist(trained_weights, initial_weights, self.order).item()
        return {"value": distance / len(context.history)}

    def get_identity(self) -> Record:
        return {"order": self.order}

    def get_columns(self, record: Record) -> list[Column]:
        return [Column(f"distance_l{self.order}", f"L{self.order} distance per epoch", record["value"])]
