"""Gradients and Hessian-vector products of the loss, over flat vectors of the selected parameters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from sharpscape.core import torch_internals
from sharpscape.core.devices import copy_to_device, copy_to_host
from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.core.memory import get_spare_bytes, get_used_bytes
from sharpscape.data.units import Units, count_examples
from sharpscape.engine.base import LossRequest
from sharpscape.engine.directions import Direction
from sharpscape.engine.execution import Execution
from sharpscape.engine.graphs import BatchResult, GraphRunner
from sharpscape.engine.session import EngineSession

# Multiplies a flat vector by the Hessian of one batch's summed loss.
HessianProduct = Callable[[Tensor], Tensor]

# The check for missing gradients runs on this many units, scales the parameters that received none by
# 1 + the coefficient, and allows this relative change in the loss. Empirical.
_CHECK_UNIT_COUNT = 2
_CHECK_COEFFICIENT = 0.5
_CHECK_TOLERANCE = 1e-5


class AutogradEngine:
    """Differentiates the loss of a session, on its device.

    Attributes:
        session: The session whose model, data and log it uses.
        names: The parameters that the session selects, in the order in which a flat vector holds them.
        parameter_sizes: The number of elements of each.
        parameter_count: The length of a flat vector.
    """

    def __init__(self, session: EngineSession) -> None:
        self.session = session
        candidates = {
            name: parameter
            for name, parameter in session.weights.parameters.items()
            if parameter.is_floating_point() and parameter.numel()
        }
        self.names = [name for name in session.weights.selected_names if name in candidates]
        if not self.names:
            raise InputError("the model, or its selected layers, has no parameters")
        for name, parameter in candidates.items():  # `create_engine` restores these flags
            parameter.requires_grad_(name in self.names)
        self._parameters = [candidates[name] for name in self.names]
        self.parameter_sizes = [parameter.numel() for parameter in self._parameters]
        self.parameter_count = sum(self.parameter_sizes)
        self._graphs = GraphRunner(session.context)
        self._verified_order = 0  # the highest order of derivative that is known to be complete
        # The graphs of the first batches of `_cached_units`.
        self._cached_products: list[BatchResult[HessianProduct]] = []
        self._cached_units: Units | None = None

    def get_execution(self) -> Execution:
        execution = self.session.get_execution(self.names)
        return replace(execution, path=self.session.context.runner.path, batch_size=self._graphs.batch_size)

    def get_center_vector(self) -> Tensor:
        """Return a copy of θ* as a flat vector."""
        return _flatten_tensors(self.session.weights.center[name] for name in self.names)

    def unflatten_vector(self, vector: Tensor) -> Direction:
        """Return views of a flat vector, by parameter name."""
        parts = zip(self.names, vector.split(self.parameter_sizes), self._parameters, strict=True)
        return {name: part.view(parameter.shape) for name, part, parameter in parts}

    def draw_random_vector(self, generator: torch.Generator, signs: bool = False) -> Tensor:
        """Draw a Gaussian vector, or one of ±1. It is drawn on the CPU, so the device does not change it."""
        if signs:
            bits = torch.empty(self.parameter_count, dtype=torch.int8).random_(2, generator=generator)
            vector = bits.mul_(2).sub_(1)
        else:
            vector = torch.randn(self.parameter_count, generator=generator, dtype=torch.float32)
        return copy_to_device(vector, self.session.device, self.session.weights.dtype)

    def compute_gradient(self, offset: Tensor, indices: Units) -> tuple[float, Tensor]:
        """Return the mean loss at θ* + `offset`, and its gradient."""

        def differentiate_loss(loss: Tensor) -> tuple[Tensor, Tensor]:
            return loss.detach(), _flatten_tensors(self._compute_gradients([loss]))

        self._verify_derivatives(indices, order=1)
        self.session.weights.apply_perturbation([(1.0, self.unflatten_vector(offset))])
        losses = []
        gradient_sum = torch.zeros_like(offset)
        weights = []
        with self._enable_derivatives(order=1):
            for (loss, gradient), weight, _ in self._graphs.map_batch_losses(indices, differentiate_loss):
                losses.append(loss)
                gradient_sum.add_(gradient)
                weights.append(weight)
        total_weight = self.sum_weights(weights)
        loss_sum = float(copy_to_host(torch.stack(losses)).sum())
        return loss_sum / total_weight, gradient_sum.div_(total_weight)

    def compute_hessian_products(self, vectors: Tensor, indices: Units) -> Tensor:
        """Multiply each row of `vectors` by the Hessian of the mean loss at θ*.

        Building a batch's graph is a third of a product's work. The graphs that fit in memory are
        therefore reused by later calls that pass the same `indices` object.
        """

        def multiply_vectors(product: HessianProduct) -> list[Tensor]:
            return [product(vector) for vector in vectors]

        map_batches = (
            self._map_cached_batches if self._cached_units is indices else self._map_and_cache_batches
        )
        product_sums = torch.zeros_like(vectors)
        weights = []
        for products, weight, _ in map_batches(indices, multiply_vectors):
            torch_internals.foreach_add_(list(product_sums), products)
            weights.append(weight)
        return product_sums.div_(self.sum_weights(weights))

    def sum_weights(self, weights: list[Tensor]) -> float:
        """Return the denominator of a mean loss from the weights of `BatchResult`s, with one wait."""
        return self._graphs.sum_weights(weights)

    def count_batches(self, indices: Units, max_batch_size: int | None = None) -> int:
        """Return the number of batches of `map_batch_hessians`, counting a single last example as one."""
        return self._graphs.count_batches(indices, max_batch_size)

    def map_batch_hessians[T](
        self, indices: Units, function: Callable[[HessianProduct], T], max_batch_size: int | None = None
    ) -> Iterator[BatchResult[T]]:
        """Call `function` on the Hessian at θ* of each batch's summed loss. Its products share one graph.

        `max_batch_size` is ignored where the user or the loss has set the batch size.
        """
        if not len(indices):
            return
        self._verify_derivatives(indices, order=2)
        self.session.weights.apply_perturbation(())
        with self._enable_derivatives(order=2):
            yield from self._graphs.map_batch_losses(
                indices, lambda loss: function(self._build_hessian_product(loss)), max_batch_size
            )

    def _build_hessian_product(self, loss: Tensor) -> HessianProduct:
        gradients = self._compute_gradients([loss], create_graph=True)
        # Any other gradient is constant, so its rows of the Hessian are zero.
        varying_indices = [index for index, gradient in enumerate(gradients) if gradient.requires_grad]
        varying_gradients = [gradients[index] for index in varying_indices]

        def multiply_vector(vector: Tensor) -> Tensor:
            parts = list(self.unflatten_vector(vector).values())
            grad_outputs = [parts[index] for index in varying_indices]
            return _flatten_tensors(self._compute_gradients(varying_gradients, grad_outputs))

        return multiply_vector

    def _map_cached_batches[T](
        self, indices: Units, function: Callable[[HessianProduct], T]
    ) -> Iterator[BatchResult[T]]:
        with self._enable_derivatives(order=2):
            for product, weight, unit_count in self._cached_products:
                yield BatchResult(function(product), weight, unit_count)
        cached_unit_count = sum(batch.unit_count for batch in self._cached_products)
        self.session.context.log.add_evaluations(count_examples(indices[:cached_unit_count]))
        yield from self.map_batch_hessians(indices[cached_unit_count:], function)

    def _map_and_cache_batches[T](
        self, indices: Units, function: Callable[[HessianProduct], T]
    ) -> Iterator[BatchResult[T]]:
        """Cache graphs while the memory in use allows. A graph's size is not known in advance."""
        self._verify_derivatives(indices, order=2)
        self._cached_products = []
        self._cached_units = None
        device = self.session.device
        max_used_bytes = get_used_bytes(device) + get_spare_bytes(device)
        is_caching = True

        def call_and_retain(product: HessianProduct) -> tuple[T, HessianProduct | None]:
            value = function(product)
            if is_caching and get_used_bytes(device) < max_used_bytes:
                return value, product
            return value, None

        for (value, product), weight, unit_count in self.map_batch_hessians(indices, call_and_retain):
            if product is None:
                is_caching = False
            else:
                self._cached_products.append(BatchResult(product, weight, unit_count))
            yield BatchResult(value, weight, unit_count)
        self._cached_units = indices

    def _verify_derivatives(self, indices: Units, order: int) -> None:
        """Raise InputError if autograd would return zero for a derivative that it cannot compute.

        It does so for weights that are used under `no_grad`, and for `once_differentiable` functions.
        """
        if self._verified_order >= order:
            return
        self._verified_order = order
        check_units = indices[:_CHECK_UNIT_COUNT]

        def find_unused_parameters(loss: Tensor) -> list[str]:
            if not loss.requires_grad:
                raise InputError("the loss has no gradient; is it computed under no_grad, or from an argmax?")
            gradients = torch.autograd.grad(loss, self._parameters, create_graph=order > 1, allow_unused=True)
            if _has_error_node(gradient.grad_fn for gradient in gradients if gradient is not None):
                raise InputError("the model has a once_differentiable function, so its Hessian is unknown")
            return [name for name, gradient in zip(self.names, gradients, strict=True) if gradient is None]

        weights = self.session.weights
        weights.apply_perturbation(())
        with self._enable_derivatives(order):
            batch_results = list(self._graphs.map_batch_losses(check_units, find_unused_parameters))
        unused_names = batch_results[0].value
        if not unused_names:
            return
        direction = {name: weights.center[name] for name in unused_names}
        request = LossRequest([direction], np.array([[0.0], [_CHECK_COEFFICIENT]]), check_units)
        (losses,) = self.session.compute_losses([request])
        center_sums, perturbed_sums = losses.sums
        if not np.allclose(center_sums, perturbed_sums, rtol=_CHECK_TOLERANCE, atol=0):
            raise InputError(
                "the loss depends on weights that get no gradient, as under no_grad or detach "
                f"({format_truncated_list(unused_names)}); remove that, or name the other layers in layers"
            )

    def _compute_gradients(
        self, outputs: list[Tensor], grad_outputs: list[Tensor] | None = None, create_graph: bool = False
    ) -> Sequence[Tensor]:
        if not outputs:
            return [torch.zeros_like(parameter) for parameter in self._parameters]
        gradients = torch.autograd.grad(
            outputs,
            self._parameters,
            grad_outputs,
            retain_graph=True,
            create_graph=create_graph,
            materialize_grads=True,
        )
        return [gradient.to_dense() for gradient in gradients]

    @contextmanager
    def _enable_derivatives(self, order: int) -> Iterator[None]:
        """Select kernels that have derivatives of this order, and explain the error of one that has none."""
        with ExitStack() as stack:
            # cuDNN's recurrent layers have no derivative in eval mode.
            if any(isinstance(module, nn.RNNBase) for module in self.session.model.modules()):
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            # Fused attention has no second derivative.
            if order > 1:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            try:
                yield
            except RuntimeError as error:
                if not torch_internals.is_differentiation_error(error):
                    raise
                cause = str(error).partition("\n")[0]
                raise InputError(f"torch cannot differentiate this model or loss: {cause}") from None


def _flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _has_error_node(roots: Iterable[Node | None]) -> bool:
    """Search the graphs below `roots` for the node that `once_differentiable` leaves."""
    pending = list(roots)
    visited: set[Node] = set()
    while pending:
        node = pending.pop()
        if node is None or node in visited:
            continue
        if torch_internals.is_error_node(node):
            return True
        visited.add(node)
        pending.extend(next_node for next_node, _ in node.next_functions)
    return False
