import pytest
from helpers import generate_clusters
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    TensorDataset,
)
from transformers.trainer_pt_utils import ShardSampler

from sharpscape.data.sources import as_examples


@pytest.fixture
def data():
    return generate_clusters(42)[0]


class CustomBatchSampler(BatchSampler):
    pass


def shard_by_accelerate(dataset):
    data_loader = pytest.importorskip("accelerate.data_loader")
    return data_loader.prepare_data_loader(DataLoader(dataset, 4), num_processes=4, process_index=1)


def shard_by_timm(dataset):
    samplers = pytest.importorskip("timm.data.distributed_sampler")
    return DataLoader(dataset, 4, sampler=samplers.OrderedDistributedSampler(dataset, 4, 1))


@pytest.mark.parametrize(
    "shard",
    [
        lambda dataset: DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 4, 1)),
        lambda dataset: DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 4, 1, drop_last=True)),
        lambda d: DataLoader(d, batch_sampler=CustomBatchSampler(DistributedSampler(d, 4, 1), 4, False)),
        shard_by_accelerate,
        shard_by_timm,
        lambda d: DataLoader(d, 4, sampler=ShardSampler(d, 4, num_processes=4, process_index=1)),
    ],
)
def test_as_examples_includes_each_example_once_for_sharded_loader(data, shard):
    loader = shard(TensorDataset(*data))
    batch_count = len(loader)
    assert as_examples(loader).dataset_indices.tolist() == list(range(42))
    assert len(loader) == batch_count
