import pytest
import torch
from helpers import build_mlp, generate_clusters, train_briefly


@pytest.fixture
def data():
    return generate_clusters(100)[0]


@pytest.fixture
def model(data):
    return train_briefly(build_mlp(), data, steps=10).eval()


@pytest.fixture
def limit_batch_size():
    """Return a function that makes a model run out of memory on batches above a size."""

    def add_limit(model, max_batch_size):
        def check_batch_size(_, inputs):
            if len(inputs[0]) > max_batch_size:
                raise torch.OutOfMemoryError("CUDA out of memory")

        model.register_forward_pre_hook(check_batch_size)

    return add_limit
