"""Temporary changes to a framework's objects, while its training step is measured."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def override_attributes(owner: object, **values: Any) -> Iterator[None]:
    """Set instance attributes of `owner` for the block. One that hides a method is removed afterwards."""
    attributes = vars(owner)
    previous_values = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(previous_values)


def ignore_call(*args: Any, **kwargs: Any) -> None:
    return
