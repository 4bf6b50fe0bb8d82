import pytest
import torch
from helpers import assert_matches_reference
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

import sharpscape
from sharpscape.data.sources import as_examples


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: (x.numpy().astype(float), y.numpy()),
        TensorDataset,
        lambda x, y: list(zip(x, y.tolist(), strict=True)),
        lambda x, y: [{"image": image, "label": label} for image, label in zip(x, y, strict=True)],
        lambda x, y: [{"input": x[i], "y": y[i], "id": f"clip {i}"} for i in range(len(y))],
        lambda x, y: Subset(TensorDataset(x.flip(0), y.flip(0)), range(len(y) - 1, -1, -1)),
        lambda x, y: DataLoader(TensorDataset(x, y), 50, shuffle=True, drop_last=True),
        lambda x, y: DataLoader(TensorDataset(x, y), batch_sampler=[range(300, 601), range(300)]),
    ],
)
def test_sharpness_is_equal_for_every_data_format(cnn, images, wrap):
    expected = sharpscape.sharpness(cnn, images, planes=4, examples=64)
    result = sharpscape.sharpness(cnn, wrap(*images), planes=4, examples=64)
    assert result.value == pytest.approx(expected.value)


def test_as_examples_uses_sampler_and_collate_fn_of_loader(cnn, images):
    def collate(items):
        return -torch.stack([x for x, _ in items]), torch.stack([y for _, y in items])

    generator = torch.Generator().manual_seed(1)
    generator_state = generator.get_state()
    sampler = SubsetRandomSampler(range(40, 100), generator)
    loader = DataLoader(TensorDataset(*images), 7, sampler=sampler, collate_fn=collate)
    result = sharpscape.sharpness(cnn, loader, planes=1)
    assert_matches_reference(result, cnn, (-images[0][40:100], images[1][40:100]))
    assert torch.equal(generator.get_state(), generator_state)


class Stream(IterableDataset):
    def __iter__(self):
        yield torch.zeros(2), 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Stream(), "a Dataset with a length"),
        (DataLoader(Stream()), "a Dataset with a length"),
        (torch.zeros(5, 2), "pair of tensors"),
        ((torch.zeros(5, 2), torch.zeros(4)), "one row for each example"),
        ((torch.zeros(0, 2), torch.zeros(0)), "no examples"),
        (DataLoader([0, 1], batch_size=None), "give it a batch size"),
    ],
)
def test_as_examples_rejects_unusable_data(data, message):
    with pytest.raises(sharpscape.InputError, match=message):
        as_examples(data)
