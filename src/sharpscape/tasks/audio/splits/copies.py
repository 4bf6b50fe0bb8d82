"""Detection of copies among clips by locality-sensitive hashing of their signatures.

Each of a fixed number of hash tables takes 24 of a signature's bits as its key. Two copies agree on all 24 in
some table, and unrelated clips in one of 17 million, so only clips that share a key are compared.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sharpscape.tasks.audio.splits.signatures import SILENT_DIGEST, Signatures
from sharpscape.tasks.audio.splits.similarity import MIN_Z_SCORE, are_similar
from sharpscape.tasks.datasets.components import merge_sets
from sharpscape.tasks.datasets.content import IndexArray, find_equal_keys

# The bits are divided into halves by frequency, and each half into 64 bytes of bits that are far apart.
_HALF_COUNT = 2
_BYTES_PER_HALF = 64
# A key is three bytes of one half: any first one, and those at these offsets from it. That makes 512 tables,
# which find a pair with a fifth of its bits wrong nine times in ten, and nearly every closer one.
_KEY_OFFSETS = ((21, 43), (9, 30), (13, 50), (17, 27))
_PAIRS_PER_BATCH = 1 << 14  # compared at once, which bounds the memory


def find_copies(signatures: Signatures, near_duplicates: bool = True) -> list[list[str]]:
    """Return the sorted sets of paths that have the same samples.

    With `near_duplicates`, the sets also join clips with the same audio up to encoding, sample rate and gain.
    """
    paths = signatures.paths
    records = signatures.records
    # Sorted, so that the result does not depend on the order of a table's rows.
    order = np.array(sorted(range(len(paths)), key=paths.__getitem__), np.int64)
    audible_indices = order[records["digest"][order] != SILENT_DIGEST]
    _, first_positions, inverse = np.unique(
        records["digest"][audible_indices], return_index=True, return_inverse=True
    )
    original_indices = audible_indices[first_positions[inverse]]
    is_original = original_indices == audible_indices
    links = list(zip(original_indices[~is_original], audible_indices[~is_original], strict=True))
    if near_duplicates:
        # A clip with fewer independent bits cannot reach `MIN_Z_SCORE`, and has only exact copies.
        comparable_indices = audible_indices[
            is_original & (records["independent_bit_count"][audible_indices] >= MIN_Z_SCORE**2)
        ]
        links += [
            (comparable_indices[first], comparable_indices[second])
            for first, second in _link_similar_records(records[comparable_indices])
        ]
    return merge_sets((paths[first], paths[second]) for first, second in links)


def _link_similar_records(records: NDArray[np.void]) -> Iterator[tuple[int, int]]:
    """Yield enough pairs of indices to connect all similar records."""
    components = np.arange(len(records))  # copies are not compared again
    compared_pairs: set[int] = set()  # nor are similar clips that are no copies, which share many keys
    for keys in _generate_keys(records["bits"]):
        candidates = find_equal_keys(keys)
        candidates = candidates[components[candidates[:, 0]] != components[candidates[:, 1]]]
        pair_ids = (candidates[:, 0] * len(records) + candidates[:, 1]).tolist()
        candidates = candidates[np.array([pair_id not in compared_pairs for pair_id in pair_ids], bool)]
        compared_pairs.update(pair_ids)
        for start in range(0, len(candidates), _PAIRS_PER_BATCH):
            batch = candidates[start : start + _PAIRS_PER_BATCH]
            matches = batch[are_similar(records[batch[:, 0]], records[batch[:, 1]])]
            components[matches[:, 1]] = components[matches[:, 0]]
            yield from map(tuple, matches.tolist())


def _generate_keys(bits: NDArray[np.uint8]) -> Iterator[IndexArray]:
    """For each hash table, yield the keys of all records."""
    for half in np.split(bits, _HALF_COUNT, axis=1):
        # Neighboring bits are correlated, so byte i is made of the bits i, i + 64, i + 128 and so on.
        spread_bits = np.unpackbits(half, axis=1).reshape(len(bits), 8, _BYTES_PER_HALF)
        key_bytes = np.packbits(spread_bits, axis=1)[:, 0].T.copy()
        for index in range(_BYTES_PER_HALF):
            first_byte = key_bytes[index].astype(np.int64) << 16
            for offsets in _KEY_OFFSETS:
                second_byte, third_byte = (
                    key_bytes[(index + offset) % _BYTES_PER_HALF] for offset in offsets
                )
                yield first_byte | second_byte.astype(np.int64) << 8 | third_byte
