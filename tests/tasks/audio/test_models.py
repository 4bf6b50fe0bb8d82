import pytest
import torch

from sharpscape import InputError
from sharpscape.tasks.audio.models import ConvBlock, Pann, cnn10, cnn14


@pytest.mark.parametrize(
    ("build_model", "parameter_count", "block_count"), [(cnn10, 4_954_058, 4), (cnn14, 79_694_282, 6)]
)
def test_pann_has_published_parameter_names_and_count(build_model, parameter_count, block_count):
    with torch.device("meta"):
        model = build_model(10)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameter_count
    block_layers = [
        f"conv_block{index + 1}.{layer}"
        for index in range(block_count)
        for layer in ("conv1", "conv2", "bn1", "bn2")
    ]
    layers = [name.removesuffix(".weight") for name in model.state_dict() if name.endswith(".weight")]
    assert layers == ["bn0", *block_layers, "fc1", "out"]


@pytest.mark.parametrize(("build_model", "frame_count"), [(cnn10, 16), (cnn14, 32)])
def test_pann_requires_enough_frames_for_pooling(build_model, frame_count):
    assert build_model(3, frame_count, width=0.05)(torch.zeros(2, 1, frame_count, 64)).shape == (2, 3)
    with pytest.raises(InputError, match=f"at least {frame_count} frames"):
        build_model(3, frame_count - 1)


@pytest.mark.parametrize(("name", "value"), [("width", 0), ("width", 64), ("width", "1"), ("dropout", 1)])
def test_cnn10_rejects_invalid_option(name, value):
    with pytest.raises(InputError, match=f"the {name} of cnn10 must .* got {value!r}"):
        cnn10(3, **{name: value})


def test_pann_repr_does_not_depend_on_class_names():
    class RenamedModel(Pann):
        pass

    class RenamedBlock(ConvBlock):
        pass

    assert repr(RenamedModel([2], 1, 3, 8, 0.2)).startswith("Pann(\n  (bn0): BatchNorm2d(")
    assert repr(RenamedBlock(1, 2, pool=True)).startswith("ConvBlock(\n  (conv1): Conv2d(")
