"""A function's data as a study's splits, with the digests and the leak checks that files get."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from sharpscape.core.arrays import Indices
from sharpscape.core.batches import (
    Batch,
    compute_batches_digest,
    compute_row_digests,
    iterate_leaves,
    make_batch_slices,
)
from sharpscape.core.errors import InputError
from sharpscape.core.progress import show_progress
from sharpscape.data.examples import Examples, TensorExamples
from sharpscape.data.sources import as_examples
from sharpscape.losses.model_calls import get_target
from sharpscape.results.data_summary import MEAN_LOSS, LeakRecord
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.tasks.data import AS_LISTED_KEY, NO_DOMAIN, DataSplit, TaskData, select_examples
from sharpscape.tasks.datasets.manifests.source import SplitSettings
from sharpscape.tasks.datasets.manifests.tables import ManifestRow
from sharpscape.tasks.datasets.split_summary import log_partition, summarize_partition
from sharpscape.tasks.datasets.splits.leaks import compute_units, find_leaks, list_groups
from sharpscape.tasks.datasets.splits.partition import NO_LABEL, partition_rows
from sharpscape.tasks.function.contract import FunctionResult

_NOUN = "examples"
_READ_CHUNK_SIZE = 256  # examples in memory at once
_RANDOMNESS_PROBE_SIZE = 16  # examples, enough to detect a transform that applies with probability 0.5


class _Location(NamedTuple):
    split_name: str  # as the function returned it
    example_index: int


@dataclass(frozen=True)
class ExampleIndex:
    """The function's examples. Each has a name such as `train/007`, from its index in the user's dataset."""

    examples: Mapping[str, Examples]  # by the split that the function returned
    sampled_train_examples: Examples | None  # with their sampler, if that draws other items in each epoch
    rows: Mapping[str, ManifestRow]  # by name
    locations: Mapping[str, _Location]  # by name
    digests: Mapping[str, str]  # by name
    classes: Sequence[str]  # empty unless each example has one class
    has_random_transform: bool  # in the training data


def index_examples(result: FunctionResult) -> ExampleIndex:
    """Read every example once, for its digest and its label."""
    examples_by_split = {name: _wrap_all_items(data) for name, data in result.splits.items()}
    rows: dict[str, ManifestRow] = {}
    locations: dict[str, _Location] = {}
    for split_name, examples in examples_by_split.items():
        fields = {name: result.get_field(name, split_name, examples) for name in result.fields}
        digit_count = len(str(examples.dataset_size))
        for index, dataset_index in enumerate(examples.dataset_indices.tolist()):
            name = f"{split_name}/{dataset_index:0{digit_count}}"
            if name in locations:  # a sampler may draw an item several times
                name += f"-{index}"
            locations[name] = _Location(split_name, index)
            row_fields = {field_name: values[index] for field_name, values in fields.items()}
            rows[name] = {"path": name, "label": NO_LABEL, "split": split_name, **row_fields}
    digest_list = []
    labels = []
    with show_progress("Reading the examples") as report_progress:
        for examples in examples_by_split.values():
            indices = np.arange(len(examples))
            for chunk in make_batch_slices(len(examples), _READ_CHUNK_SIZE):
                chunk_digests, chunk_labels = _read_digests_and_labels(examples, indices[chunk])
                digest_list += chunk_digests
                labels += chunk_labels
                report_progress(len(labels), len(rows))
    digests = dict(zip(rows, digest_list, strict=True))
    classes = _list_classes(result, labels)
    if classes:
        for row, label in zip(rows.values(), labels, strict=True):
            row["label"] = classes[label or 0]
    train_examples = as_examples(result.splits["train"])
    sampled_examples = train_examples if train_examples.draw_storage_indices else None
    has_random_transform = _is_randomly_transformed(result.splits["train"])
    return ExampleIndex(
        examples_by_split, sampled_examples, rows, locations, digests, classes, has_random_transform
    )


def split_examples(
    result: FunctionResult, index: ExampleIndex, settings: SplitSettings, as_listed: bool, keeps_copies: bool
) -> TaskData:
    """With `as_listed`, the splits are the function's, and leaks between them are only reported."""
    names_by_digest = defaultdict(list)
    for name, digest in index.digests.items():
        names_by_digest[digest].append(name)
    if names_by_digest.pop(_compute_example_digest([]), None) and not as_listed:
        raise InputError(
            f"the batches of {result.name} hold no tensor to hash; return tuples or dicts of tensors"
        )
    copies = [] if keeps_copies else [names for names in names_by_digest.values() if len(names) > 1]
    # Listed splits need not have the same classes.
    rows = [row | {"label": NO_LABEL} if as_listed else row for row in index.rows.values()]
    try:
        partition = partition_rows(rows, settings, compute_units(rows, copies), as_listed, copies, _NOUN)
    except InputError as error:
        if not copies:
            raise
        raise InputError(
            f"{error}. {sum(map(len, copies)):,} examples equal another and cannot lie in different splits; "
            "if they are separate observations, set keep_copies = true under [data]"
        ) from None
    split_names = {item.path: name for name, items in partition.splits.items() for item in items}
    leaks = find_leaks(split_names, {"copy": copies, "group": list_groups(rows)})
    metric = result.metric.summary if result.metric else None
    notes = ["Equal examples may be in different splits (keep_copies = true)."] if keeps_copies else []
    if index.has_random_transform:
        notes.append(
            "The training examples are randomly transformed, so only groups can show that one is a test "
            "example too, and any split that is cut from them keeps one draw of the transform."
        )
    summary = replace(
        summarize_partition(partition, settings, _NOUN),
        classes=tuple(index.classes),
        leaks=tuple(LeakRecord(**leak.to_record()) for leak in leaks),
        near_duplicates=None,
        notes=tuple(notes),
        metric=metric or (None if index.classes else MEAN_LOSS),
    )
    log_partition(partition, summary, _NOUN)
    return TaskData(
        splits={
            name: _create_split([item.path for item in items], index)
            for name, items in partition.splits.items()
        },
        summary=summary,
        seen_domains=sorted({item.domain or NO_DOMAIN for item in partition.train}),
        origin_entries={AS_LISTED_KEY: as_listed},
    )


def _wrap_all_items(data: Any) -> Examples:
    """Return every item that a loader's sampler may draw."""
    examples = as_examples(data)
    if examples.draw_storage_indices is None:
        return examples
    return as_examples(DataLoader(data.dataset, examples.loader_batch_size or 1, collate_fn=data.collate_fn))


def _read_digests_and_labels(examples: Examples, indices: Indices) -> tuple[list[str], list[int | None]]:
    if isinstance(examples, TensorExamples):
        tensors = examples.read_rows(examples.storage_indices[indices])
        return compute_row_digests(tensors), _list_class_indices(get_target(tensors), len(indices))
    batches = examples.read_batches(indices, 1)
    return list(map(_compute_example_digest, batches)), list(map(_get_class_index, batches))


def _compute_example_digest(batch: Batch) -> str:
    """A `collate_fn` may return an object of the user's class, whose attributes hold the tensors."""
    leaves = iterate_leaves(batch)
    return compute_batches_digest(
        leaf if isinstance(leaf, Tensor) else getattr(leaf, "__dict__", leaf) for leaf in leaves
    )


def _is_randomly_transformed(data: Any) -> bool:
    if isinstance(data, DataLoader):
        data = DataLoader(data.dataset, collate_fn=data.collate_fn)  # without its sampler
    digest_lists = []
    for seed in (0, 1):
        examples = as_examples(data, seed)
        batches = examples.read_batches(np.arange(min(len(examples), _RANDOMNESS_PROBE_SIZE)), 1)
        digest_lists.append(list(map(_compute_example_digest, batches)))
    return digest_lists[0] != digest_lists[1]


def _get_class_index(batch: Batch) -> int | None:
    target = get_target(batch) if isinstance(batch, Mapping | list | tuple) else None
    return _list_class_indices(target, 1)[0]


def _list_class_indices(targets: object, example_count: int) -> list[int | None]:
    """Return the class of each example of a batch, or None for an example without one."""
    if (
        not isinstance(targets, Tensor)
        or targets.ndim > 1
        or targets.numel() != example_count
        or targets.is_floating_point()
    ):
        return [None] * example_count
    return [int(target) if target >= 0 else None for target in targets.flatten().tolist()]


def _list_classes(result: FunctionResult, labels: Sequence[int | None]) -> Sequence[str]:
    """Under another loss than cross-entropy, integer targets are classes only if the function names them."""
    class_count = 1 + max(filter(None, labels), default=0)
    if result.classes is not None:
        if None in labels or class_count > len(result.classes):
            raise InputError(
                f"{result.name} returns {len(result.classes)} classes, so each target must be an integer "
                f"from 0 to {len(result.classes) - 1}"
            )
        return result.classes
    loss = result.loss
    is_cross_entropy = loss.loss in (None, F.cross_entropy, F.nll_loss) or isinstance(
        loss.loss, nn.CrossEntropyLoss | nn.NLLLoss
    )
    if None in labels or loss.batch_loss is not None or not is_cross_entropy:
        return []
    return list(map(str, range(class_count)))


def _create_split(names: Sequence[str], index: ExampleIndex) -> DataSplit:
    names = sorted(names, key=index.locations.__getitem__)
    locations = [index.locations[name] for name in names]
    source_names = {location.split_name for location in locations} or {"train"}
    if len(source_names) > 1:
        raise InputError(
            f"the test split would join examples of {' and '.join(sorted(source_names))}; for data.folds or "
            "data.unseen, let the function return all its data as train"
        )
    (source_name,) = source_names
    examples = index.examples[source_name]
    sampled_examples = index.sampled_train_examples if source_name == "train" else None
    item_digests = {name: index.digests[name] for name in names}
    digest_inputs: list[object] = list(item_digests.values())
    if len(names) < len(examples):
        if names and (sampled_examples or examples.loader_batches):
            raise InputError(
                "the study must move or leave out some examples, which a custom sampler could still draw; "
                "return disjoint train, valid and test data, or a loader without that sampler"
            )
        examples = select_examples(
            examples, np.array([location.example_index for location in locations], np.intp)
        )
    elif sampled_examples:
        examples = sampled_examples
        digest_inputs.append(examples.dataset_indices.tolist())
        names = [names[dataset_index] for dataset_index in examples.dataset_indices.tolist()]
    first_row = next(iter(index.rows.values()))
    field_names = [field_name for field_name in ("label", "domain", "group") if first_row.get(field_name)]
    return DataSplit(
        examples=examples,
        digest=compute_fingerprint(digest_inputs),
        fields={field_name: [index.rows[name][field_name] for name in names] for field_name in field_names},
        item_digests=item_digests,
    )
