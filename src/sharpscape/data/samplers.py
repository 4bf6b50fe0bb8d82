"""The dataset indices that a DataLoader's sampler yields."""

import copy
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from sharpscape.core.errors import InputError
from sharpscape.core.random_generators import seed_generators
from sharpscape.core.random_state import fork_random_state

# A sampler's rank and the number of ranks, as torch and as transformers name them.
_SHARD_ATTRIBUTES = (("rank", "num_replicas"), ("process_index", "num_processes"))


class SamplerDraw(NamedTuple):
    """One epoch of a loader, over all ranks.

    Attributes:
        indices: The dataset indices, in the sampler's order.
        batch_size: The loader's batch size, or None for a custom batch sampler.
        batch_lengths: For a custom batch sampler, the lengths of the consecutive batches in `indices`.
    """

    indices: list[int]
    batch_size: int | None
    batch_lengths: list[int] | None


def draw_epoch(loader: DataLoader[Any], seed: int) -> SamplerDraw:
    """Run the loader's sampler under `seed`. Its generator and the global random state are restored."""
    batch_sampler: Any = loader.batch_sampler
    if batch_sampler is None:
        raise InputError("a DataLoader with batch_size=None yields no single examples; give it a batch size")
    is_accelerate_shard = hasattr(batch_sampler, "process_index") and hasattr(batch_sampler, "batch_sampler")
    if is_accelerate_shard:
        batch_sampler = batch_sampler.batch_sampler
    if type(batch_sampler) is BatchSampler:
        return SamplerDraw(_draw_all_ranks(batch_sampler.sampler, seed), batch_sampler.batch_size, None)
    if len(_get_shards(getattr(batch_sampler, "sampler", None))) > 1:
        batch_sampler = copy.copy(batch_sampler)
        batch_sampler.sampler = _draw_all_ranks(batch_sampler.sampler, seed)
    shards = _get_shards(batch_sampler)
    batches = [batch for shard in shards for batch in _run_sampler(shard, seed) if len(batch)]
    indices = [int(index) for batch in batches for index in batch]
    return SamplerDraw(indices, None, [len(batch) for batch in batches])


def _draw_all_ranks(sampler: Any, seed: int) -> list[int]:
    if isinstance(sampler, DistributedSampler) and hasattr(sampler, "dataset"):
        sampler = copy.copy(sampler)
        sampler.num_replicas = 1
        sampler.rank = 0
        sampler.num_samples = len(sampler.dataset)
        sampler.total_size = len(sampler.dataset)
    shards = _get_shards(sampler)
    indices = [int(index) for shard in shards for index in _run_sampler(shard, seed)]
    # Shards are padded to one length with repeated examples.
    return list(dict.fromkeys(indices)) if len(shards) > 1 else indices


def _get_shards(sampler: Any) -> list[Any]:
    """Return the sampler of each rank."""
    for rank_name, count_name in _SHARD_ATTRIBUTES:
        if hasattr(sampler, rank_name) and getattr(sampler, count_name, 1) > 1:
            shards = [copy.copy(sampler) for _ in range(getattr(sampler, count_name))]
            for rank, shard in enumerate(shards):
                setattr(shard, rank_name, rank)
            return shards
    return [sampler]


def _run_sampler(sampler: Any, seed: int) -> list[Any]:
    generator = getattr(sampler, "generator", None)
    with (
        fork_random_state(seed),
        seed_generators([generator] if isinstance(generator, torch.Generator) else [], seed),
    ):
        return list(sampler)
