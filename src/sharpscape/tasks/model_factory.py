"""Resolution of a network's name in a study file to a function that builds the model.

Such a factory is called under the run's seed, with the task's keywords and the grid's options, and returns an
untrained `nn.Module`.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from sharpscape.core.errors import InputError, format_suggestion
from sharpscape.core.random_state import fork_random_state
from sharpscape.storage.serialization import Record
from sharpscape.tasks.user_code import compute_source_digest, find_function

type ModelFactory = Callable[..., nn.Module]

PRETRAINED_KEYWORD = "pretrained"  # passed as True for a run with weights = "pretrained"
PROBE_BATCH_SIZE = 2  # a model that calls squeeze() fails on a batch of one


def normalize_network_name(name: str) -> str:
    """Built-in names are case-insensitive, unlike those of modules and hub models."""
    return name if ":" in name or "/" in name else name.lower()


@dataclass(frozen=True)
class Network:
    """A built-in network, or a user's `module:function`. A task may subclass it to accept other names."""

    other_name_forms: ClassVar[str] = "module:function"  # for the message about an unknown name

    name: str
    base_directory: Path  # where a user's module is searched for
    built_in_networks: Mapping[str, ModelFactory]
    provided_keywords: tuple[str, ...]  # those that the task passes, which are not options

    @property
    def is_built_in(self) -> bool:
        return self.name in self.built_in_networks

    @property
    def masks_padding(self) -> bool:
        """Whether the model ignores the padding of its inputs."""
        return False

    def load_factory(self) -> ModelFactory:
        """Not cached, since a user's module is imported again after it is edited."""
        if ":" in self.name:
            return find_function(self.name, self.base_directory)
        if not self.is_built_in:
            advice = f"use {self.other_name_forms}"
            if self.built_in_networks:
                suggestion = format_suggestion(self.name, self.built_in_networks)
                advice = f"{suggestion} (others are {self.other_name_forms})"
            raise InputError(f"no network is named {self.name!r}; {advice}")
        return self.built_in_networks[self.name]

    def compute_source_digest(self) -> str | None:
        """Return a digest of the user's code, so that an edit gives new run IDs."""
        return compute_source_digest(self.name, self.base_directory) if ":" in self.name else None

    def get_default_options(self) -> Record:
        """Return the options that the factory's signature names, with their defaults."""
        return {
            parameter.name: parameter.default
            for parameter in inspect.signature(self.load_factory()).parameters.values()
            if self._is_option(parameter.name) and parameter.kind != parameter.VAR_KEYWORD
        }

    def normalize_options(self, options: Record) -> Record:
        """Return `options` as they enter a run's ID, so that spelling out a default gives the same run."""
        defaults = {
            name: value
            for name, value in self.get_default_options().items()
            if isinstance(value, int | float | str)
        }
        return {
            name: float(value) if type(value) is int else value
            for name, value in (defaults | options).items()
        }

    def build_model(
        self, keywords: Record, seed: int, probe: Callable[[nn.Module], None] | None = None
    ) -> nn.Module:
        """Call the factory, and return the model in eval mode.

        `probe` checks the model. It runs under the same seed, so its forward pass initializes lazy layers.
        """
        factory = self.load_factory()
        try:
            inspect.signature(factory).bind(**keywords)
        except TypeError as error:
            raise InputError(f"{self.name} {self._explain_keyword_mismatch(keywords, error)}") from None
        with fork_random_state(seed):
            try:
                model = factory(**keywords)
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"{self.name} raises {error!r} when called with {keywords}") from error
            if not isinstance(model, nn.Module):
                raise InputError(f"{self.name} must return an nn.Module, not a {type(model).__name__}")
            model.eval()
            if probe is not None:
                probe(model)
        return model

    def build_classifier(
        self, keywords: Record, input_shape: tuple[int, ...], class_count: int, seed: int
    ) -> nn.Module:
        """Build the model, and check that it maps one input of `input_shape` to a logit for each class."""
        batch_shape = (PROBE_BATCH_SIZE, *input_shape)
        output_shape = (PROBE_BATCH_SIZE, class_count)

        @torch.no_grad()
        def check_output(model: nn.Module) -> None:
            try:
                output = model(torch.zeros(batch_shape))
            except (RuntimeError, ValueError, AssertionError) as error:
                raise InputError(f"{self.name} fails on an input of shape {batch_shape}: {error}") from None
            if getattr(output, "shape", None) != output_shape:
                raise InputError(
                    f"{self.name} must map an input of shape {batch_shape} to logits of {output_shape}"
                )

        return self.build_model({"classes": class_count, **keywords}, seed, check_output)

    def _is_option(self, keyword: str) -> bool:
        return keyword != PRETRAINED_KEYWORD and keyword not in self.provided_keywords

    def _explain_keyword_mismatch(self, keywords: Record, error: TypeError) -> str:
        parameters = inspect.signature(self.load_factory()).parameters
        if PRETRAINED_KEYWORD in keywords and PRETRAINED_KEYWORD not in parameters:
            return "has no pretrained weights; set weights to the path of a file"
        options = self.get_default_options()
        unknown = [name for name in keywords if self._is_option(name) and name not in options]
        if options and unknown:
            return f"has no option {unknown[0]!r}; {format_suggestion(unknown[0], options)}"
        return f"must take the keywords {', '.join(keywords)}: {error}"


@torch.no_grad()
def find_classifier_head(model: nn.Module, inputs: Tensor, class_count: int) -> str:
    """Return the name of the last layer to run on `inputs` that has an output for each class."""
    names_by_layer: dict[nn.Module, str] = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) and len(layer.weight) == class_count
    }
    called_names: list[str] = []

    def record_call(layer: nn.Module, *_: object) -> None:
        called_names.append(names_by_layer[layer])

    hooks = [layer.register_forward_hook(record_call) for layer in names_by_layer]
    model(inputs)
    for hook in hooks:
        hook.remove()
    if not called_names:
        raise InputError(
            "the network has no linear or convolutional head to replace; load its weights yourself"
        )
    return called_names[-1]
