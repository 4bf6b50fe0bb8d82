import pytest
import torch
from helpers import build_mlp, compute_center_loss, generate_clusters
from torch import nn

import sharpscape


@pytest.fixture
def data():
    return generate_clusters(42)[0]


@pytest.mark.parametrize(
    "call", [sharpscape.sharpness, lambda model, data: sharpscape.train(model, data, data)]
)
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(15, 4), r"fails on a batch of torch.float32 \(4, 16\)"),
        (nn.LazyLinear(4), "lazy module .* call the model on one batch first"),
        (nn.Linear(16, 4, device="meta"), "meta device"),
    ],
)
def test_model_check_raises_one_line_error_for_unusable_model(data, call, model, message):
    with pytest.raises(sharpscape.InputError, match=message) as error:
        call(model, data)
    assert "\n" not in str(error.value)


def test_model_check_accepts_lazy_module_with_loaded_weights(data):
    source = nn.Linear(16, 4)
    model = nn.LazyLinear(4)
    model.load_state_dict(source.state_dict())
    assert compute_center_loss(model, data) == pytest.approx(compute_center_loss(source, data))
    assert torch.equal(model(data[0]), source(data[0]))


def test_model_check_rejects_sharded_model(data):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        model = fully_shard(build_mlp(), mesh=init_device_mesh("cpu", (2,)))
        for call in (sharpscape.sharpness, sharpscape.hessian, lambda model, _: sharpscape.directions(model)):
            with pytest.raises(sharpscape.InputError, match="0.weight is sharded"):
                call(model, data)
    finally:
        torch.distributed.destroy_process_group()
