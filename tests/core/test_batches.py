from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from sharpscape.core.batches import compute_batches_digest, make_batch_slices


def test_batches_digest_covers_dataclasses_and_nested_and_strided_tensors():
    @dataclass
    class Item:
        value: object

    def build_items(value):
        table = torch.full((3, 3), value).T
        nested = torch.nested.nested_tensor([table[0], table[1, :2]], layout=torch.jagged)
        return [Item(value), nested, table[0, 1:2]]

    digests = [[compute_batches_digest([item]) for item in build_items(value)] for value in (1.0, 1.0, 2.0)]
    assert digests[0] == digests[1]
    assert not set(digests[0]) & set(digests[2])


@given(st.integers(2, 300), st.integers(2, 40))
def test_batch_slices_cover_all_examples_without_single_example_batch(count, size):
    batches = [range(count)[batch_slice] for batch_slice in make_batch_slices(count, size)]
    assert [index for batch in batches for index in batch] == list(range(count))
    assert all(2 <= len(batch) <= size + 1 for batch in batches)


def test_batches_digest_matches_stored_value():
    batch = {
        "inputs": torch.arange(6.0).view(2, 3),
        "labels": np.arange(2, dtype=np.int64),
        "id": ("a", 1, 0.5),
    }
    assert compute_batches_digest([batch]) == "848eb1135d02b786"
