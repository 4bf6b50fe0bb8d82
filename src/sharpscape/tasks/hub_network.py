"""Networks that a library such as timm builds by name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

from sharpscape.core.errors import InputError
from sharpscape.storage.hashing import compute_file_sha256, compute_fingerprint
from sharpscape.tasks.model_factory import ModelFactory, Network


@dataclass(frozen=True)
class HubNetwork(Network):
    """Also accepts `HUB/NAME`, where `NAME` may be a directory relative to the study file."""

    hub_factories: ClassVar[Mapping[str, ModelFactory]]  # by `HUB`; each takes `NAME` first

    def load_factory(self) -> ModelFactory:
        if not self._is_hub_model:
            return super().load_factory()
        hub, _, model_name = self.name.partition("/")
        return partial(self.hub_factories[hub], str(self._find_local_copy() or model_name))

    def compute_source_digest(self) -> str | None:
        if not self._is_hub_model:
            return super().compute_source_digest()
        directory = self._find_local_copy()
        if directory is None:
            return None
        paths = filter(Path.is_file, directory.iterdir())
        return compute_fingerprint({path.name: compute_file_sha256(path) for path in paths})

    @property
    def _is_hub_model(self) -> bool:
        hub, _, model_name = self.name.partition("/")
        return hub in self.hub_factories and bool(model_name)

    def _find_local_copy(self) -> Path | None:
        directory = self.base_directory / self.name.partition("/")[2]
        return directory if directory.is_dir() else None


@contextmanager
def translate_loading_errors(name: str, package: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(f"{name} needs the package {package} ({error}); pip install it") from None
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{package} cannot build {name}: {error}") from None
