"""`create_engine`, through which every measure gets its engine, and `use_engine`, which selects another."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Annotated, NamedTuple, Protocol

import torch
from pydantic import Field
from torch import nn

from sharpscape.core import devices
from sharpscape.core.models import require_local_weights, require_model, unwrap_model
from sharpscape.core.random_state import fork_random_state
from sharpscape.core.torch_internals import is_compiler_loaded
from sharpscape.core.validation import PositiveInteger, validate_value
from sharpscape.data.examples import Examples
from sharpscape.engine.base import Engine
from sharpscape.engine.cpu.allocator import raise_malloc_thresholds
from sharpscape.engine.execution import Precision
from sharpscape.engine.parameters import use_parameter_copies
from sharpscape.engine.probe_cache import ProbeCache
from sharpscape.engine.probing import probe_model
from sharpscape.engine.profile import ModelProfile
from sharpscape.engine.runner import ModelRunner
from sharpscape.engine.selection import ALL_PARAMETERS, Selection
from sharpscape.engine.sequential import SequentialEngine
from sharpscape.engine.session import EngineContext, EngineFactory, EngineSession
from sharpscape.losses.adapters import LossSpec

_MAX_BATCH_SIZE = 1 << 24  # examples; a bound against mistyped values
_BatchSize = Annotated[PositiveInteger, Field(le=_MAX_BATCH_SIZE)]


class EngineSpec(NamedTuple):
    """The arguments of `create_engine` that define the losses, for a worker in another process."""

    model: nn.Module
    examples: Examples
    loss: LossSpec
    precision: Precision
    batch_size: int | None
    selection: Selection


class WorkerPool(Protocol):
    """Workers in other processes that share the requests of a measurement."""

    def start_workers(self, spec: EngineSpec) -> AbstractContextManager[EngineFactory]:
        """Send `spec` to the workers, and yield the factory of an engine that uses them."""


def _build_default_engine(context: EngineContext) -> Engine:
    return SequentialEngine(context.runner, context.profile)


_engine_factory: ContextVar[EngineFactory] = ContextVar("engine_factory", default=_build_default_engine)


@contextmanager
def use_engine(factory: EngineFactory) -> Iterator[None]:
    """Make the measures inside the block compute their losses with the engine `factory(context)`.

    Derivatives still come from `AutogradEngine`, and a measure with a `cluster` uses the cluster's engine.
    """
    with _engine_factory.set(factory):
        yield


@contextmanager
def create_engine(
    model: nn.Module,
    examples: Examples,
    loss: LossSpec,
    device: str | torch.device,
    precision: Precision = "mixed",
    batch_size: int | None = None,
    cluster: WorkerPool | None = None,
    *,
    selection: Selection = ALL_PARAMETERS,
    probe_cache: ProbeCache | None = None,
) -> Iterator[EngineSession]:
    """Probe the model and yield a session. The model and the global random state are restored afterwards.

    Only the parameters in `selection` may be perturbed. A `probe_cache` skips the probing of a known model.

    Raises:
        InputError: An argument is invalid, or the model or the loss cannot be measured.
    """
    require_model(model)
    require_local_weights(model)
    precision = validate_value("precision", precision, Precision)
    if batch_size is not None:
        batch_size = validate_value("batch_size", batch_size, _BatchSize)
    device = devices.resolve_device(device, model)
    factory_context: AbstractContextManager[EngineFactory] = nullcontext(_engine_factory.get())
    if cluster is not None:
        # The workers receive the model before probing moves it to `device` and fills its caches.
        spec = EngineSpec(unwrap_model(model), examples, loss, precision, batch_size, selection)
        factory_context = cluster.start_workers(spec)
    with (
        factory_context as build_engine,
        open_engine_context(
            model,
            examples,
            loss,
            device,
            precision,
            batch_size,
            selection=selection,
            probe_cache=probe_cache,
            is_distributed=cluster is not None,
        ) as context,
    ):
        yield EngineSession(context, build_engine(context))


@contextmanager
def open_engine_context(
    model: nn.Module,
    examples: Examples,
    loss: LossSpec,
    device: torch.device,
    precision: Precision,
    batch_size: int | None = None,
    *,
    selection: Selection = ALL_PARAMETERS,
    probe_cache: ProbeCache | None = None,
    perturbs: bool = True,
    is_distributed: bool = False,
) -> Iterator[EngineContext]:
    """Isolate the model and torch's global modes from the caller's, and probe the model.

    `perturbs` is False for a caller that needs the losses at the model's current weights only.
    """
    raise_malloc_thresholds()
    with (
        torch.inference_mode(False),
        fork_random_state(0, device),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        devices.use_float32_precision(device, tf32=precision == "tf32"),
        _disable_compilation(),
        use_parameter_copies(model, device, selection) as weights,
    ):
        model = unwrap_model(model)  # a wrapper would scatter or recompile on every call

        def run_probe() -> tuple[ModelProfile, ModelRunner]:
            if perturbs:
                examples.require_repeatable(has_one_cache=not is_distributed)
            return probe_model(
                model, weights, examples, loss, device, precision, batch_size, perturbs=perturbs
            )

        profile, runner = (
            run_probe() if probe_cache is None else probe_cache.get_or_probe(model, weights, run_probe)
        )
        yield EngineContext(
            model=model,
            weights=weights,
            examples=runner.examples,
            device=device,
            profile=profile,
            runner=runner,
            log=runner.log,
        )


def _disable_compilation() -> AbstractContextManager[object]:
    """Run compiled submodules eagerly, since they may hold frozen copies of their weights."""
    return torch.compiler.set_stance("force_eager") if is_compiler_loaded() else nullcontext()
