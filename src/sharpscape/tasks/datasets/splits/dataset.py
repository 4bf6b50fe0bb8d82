"""A dataset's files, split into training, validation and test without leakage between the splits."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sharpscape.core.errors import InputError
from sharpscape.tasks.datasets.components import merge_sets
from sharpscape.tasks.datasets.content import Copies, divide_by_label
from sharpscape.tasks.datasets.manifests.manifest import Manifest, load_manifest
from sharpscape.tasks.datasets.manifests.source import Source
from sharpscape.tasks.datasets.manifests.tables import ManifestRow
from sharpscape.tasks.datasets.splits.deviations import Deviations, find_deviations
from sharpscape.tasks.datasets.splits.format_variants import list_format_variants
from sharpscape.tasks.datasets.splits.leaks import Leak, compute_units, find_leaks, list_groups
from sharpscape.tasks.datasets.splits.parallel_recordings import (
    assign_takes_as_groups,
    check_parallel_recording_leakage,
)
from sharpscape.tasks.datasets.splits.partition import Item, Partition, make_item, partition_rows


@dataclass(frozen=True, kw_only=True)
class SplitDataset(Partition):
    root: Path
    source: Source = field(compare=False)
    as_listed: bool = field(compare=False)
    leaks: Sequence[Leak] = ()  # only where models are already trained on this split
    is_legacy: bool = False  # listed and split as by release 0.1.0
    deviations: Deviations = field(default_factory=Deviations, compare=False)
    notes: Sequence[str] = field(default=(), compare=False)  # sentences on how the files were read


def read_dataset(root: Path, source: Source, as_listed: bool = False, copies: Copies = ()) -> SplitDataset:
    """Split the dataset by its lists and file names. No file is decoded, so `separate_copies` must follow.

    `as_listed` is for weights that are already trained on the listed files. Then no default fraction is held
    out, so a split that the data does not mark may be empty, and no training file is excluded.
    """
    reserved_domains = source.media.read_unseen_domains(root)
    if reserved_domains and not source.unseen:
        source = replace(source, unseen=reserved_domains)
    manifest = load_manifest(root, source)
    rows = _group_parallel_takes(manifest)
    all_copies = add_format_variants(copies, {row["path"]: row["label"] for row in rows})

    def split_linked_rows(linked_copies: Copies) -> SplitDataset:
        return split_rows(root, source, rows, compute_units(rows, linked_copies), as_listed, linked_copies)

    try:
        dataset = split_linked_rows(all_copies)
    except InputError as error:
        explanation = " ".join(manifest.notes)  # unless the split succeeds without the copies
        with suppress(InputError):
            split_linked_rows(())
            explanation = _explain_copies(
                all_copies, may_be_false_positive=bool(copies) and source.near_duplicates
            )
        raise InputError(". ".join(filter(None, [str(error), explanation]))) from None
    splits = dataset.splits_by_path
    if source.parallel is None and not manifest.has_published_groups:
        check_parallel_recording_leakage(root, rows, splits, source.media)
    return replace(
        dataset,
        leaks=find_leaks(splits, {"copy": all_copies, "group": list_groups(rows)}) if as_listed else (),
        deviations=find_deviations(
            splits, manifest.recognition, manifest.marks, source.validation is not None
        ),
        notes=manifest.notes,
    )


def separate_copies(dataset: SplitDataset, cache_directory: Path | None = None) -> SplitDataset:
    """Split `dataset` again so that no two splits share content. Without copies, return it unchanged."""
    return split_with_copies(dataset, search_copies(dataset, cache_directory))


def split_with_copies(dataset: SplitDataset, copies: Copies) -> SplitDataset:
    return read_dataset(dataset.root, dataset.source, dataset.as_listed, copies) if copies else dataset


def search_copies(dataset: SplitDataset, cache_directory: Path | None) -> Copies:
    """Return the sets of files that must share a split because they have the same content."""
    source = dataset.source
    analysis = source.media.analyze_files(
        dataset.root, dataset.paths, source.near_duplicates, cache_directory
    )
    return analysis.select_linked_copies(dataset.labels)


def add_format_variants(copies: Copies, labels: Mapping[str, str]) -> Copies:
    """Merge `copies` with the sets of files that have one label and differ only in their file format."""
    return merge_sets([*copies, *divide_by_label(list_format_variants(list(labels)), labels)])


def read_items(root: Path, source: Source) -> list[Item]:
    """Return all files without splitting them."""
    return [make_item(row) for row in _group_parallel_takes(load_manifest(root, source))]


def split_rows(
    root: Path,
    source: Source,
    rows: Sequence[ManifestRow],
    units: Mapping[str, str],
    as_listed: bool,
    copies: Copies = (),
) -> SplitDataset:
    partition = partition_rows(rows, source, units, as_listed, copies, source.media.noun)
    return SplitDataset(**vars(partition), root=root, source=source, as_listed=as_listed)


def _group_parallel_takes(manifest: Manifest) -> list[ManifestRow]:
    """Return the rows, with takes as groups if `parallel` is set and the groups are not published ones."""
    if manifest.source.parallel and not manifest.has_published_groups:
        return assign_takes_as_groups(manifest.rows)
    return manifest.rows


def _explain_copies(copies: Copies, may_be_false_positive: bool) -> str:
    explanation = (
        f"The cause is {sum(map(len, copies)):,} files that are copies of each other and cannot lie in "
        f"different splits, such as {' and '.join(max(copies, key=len)[:2])}; sharpscape data info lists them"
    )
    if may_be_false_positive:
        explanation += ". If they are not copies, set near_duplicates = false under [data]"
    return explanation
