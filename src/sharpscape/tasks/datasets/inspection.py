"""The inventory of a dataset: its file counts, their sizes and its problems."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sharpscape.core.errors import InputError
from sharpscape.storage.result import Result
from sharpscape.storage.serialization import declare_keys
from sharpscape.tasks.datasets.components import merge_sets
from sharpscape.tasks.datasets.content import ContentAnalysis, Copies
from sharpscape.tasks.datasets.manifests.manifest import find_manifest_problems
from sharpscape.tasks.datasets.manifests.source import Media, Source
from sharpscape.tasks.datasets.splits.dataset import read_dataset, read_items
from sharpscape.tasks.datasets.splits.format_variants import list_format_variants
from sharpscape.tasks.datasets.splits.partition import ExclusionReason, Item, describe_left_out

_UNSEEN_SUFFIX = " (unseen)"
_NOT_SPLIT = "not split"

# By "split", "class" and "domain", then by name: the count under `Media.noun`, and the size under its unit.
type _Totals = dict[str, dict[str, dict[str, float]]]


@declare_keys(
    ("amounts", "totals"),
    ("unseen", "unseen_domains"),
    ("left_out", "exclusion_counts"),
    ("other_files", "other_file_counts"),
    "problems",
    unstored=["media"],
)
@dataclass(frozen=True)
class Inventory(Result):
    """The result of `data info`."""

    totals: _Totals
    unseen_domains: list[str]
    exclusion_counts: dict[ExclusionReason, int]
    other_file_counts: dict[str, int]  # of the files of other types, by extension
    problems: list[str]
    media: Media

    def __str__(self) -> str:
        width = len(_UNSEEN_SUFFIX) + max(len(name) for table in self.totals.values() for name in table)
        noun = self.media.noun
        unit = self.media.size_unit
        lines = []
        for kind, table in self.totals.items():
            lines.append(f"{kind.capitalize():{width + 2}} {noun:>9} {unit:>10}")
            for name, total in table.items():
                suffix = _UNSEEN_SUFFIX if kind == "domain" and name in self.unseen_domains else ""
                lines.append(f"  {name + suffix:{width}} {total[noun]:9,} {total[unit]:10.3f}")
        lines += describe_left_out(self.exclusion_counts, noun)
        if self.other_file_counts:
            counts = ", ".join(
                f"{count:,} {extension}" for extension, count in self.other_file_counts.items()
            )
            lines.append(f"Other files among the {noun}, which are not read: {counts}")
        lines.append(f"Problems ({len(self.problems):,}):" if self.problems else "No problems were found.")
        return "\n".join([*lines, *(f"  {problem}" for problem in self.problems)])


def inspect_dataset(root: Path, source: Source) -> Inventory:
    """Decode every file and collect all problems, instead of raising an error at the first."""
    items = read_items(root, source)
    media = source.media
    analysis = media.analyze_files(root, [item.path for item in items], source.near_duplicates, None)
    linked_copies = analysis.select_linked_copies({item.path: item.label for item in items})
    problems = find_manifest_problems(root, source)
    splits = {_NOT_SPLIT: items}
    unseen_domains = []
    exclusion_counts = {}
    try:
        dataset = read_dataset(root, source)  # as in a study, errors in the names come first
        if linked_copies:
            dataset = read_dataset(root, source, copies=linked_copies)
    except InputError as error:
        problems.append(str(error))
    else:
        splits = dataset.splits | {"left out": list(dataset.left_out)}
        unseen_domains = dataset.unseen_domains
        exclusion_counts = dataset.count_left_out()
        problems += [f"the class {name} has no test {media.noun}" for name in dataset.untested_classes]

    problems += [f"{path} {error}" for path, error in sorted(analysis.errors.items())]
    problems += [f"{path} {warning}" for path, warning in analysis.warnings.items()]
    problems += _describe_copies(analysis, splits, media.content_noun)
    totals = _sum_item_totals(splits, analysis.sizes, media)
    other_file_counts = media.file_type.count_other_files(root)
    return Inventory(totals, unseen_domains, exclusion_counts, other_file_counts, problems, media)


def _index_sets(copies: Copies) -> dict[str, int]:
    return {path: index for index, paths in enumerate(copies) for path in paths}


def _describe_copies(
    analysis: ContentAnalysis, splits: Mapping[str, Sequence[Item]], content_noun: str
) -> Iterator[str]:
    """Yield a problem for each copy, and for each format variant of another file."""
    entries = {item.path: (split, item) for split, items in splits.items() for item in items}
    similar_indices = _index_sets(analysis.similar_sets)
    identical_indices = _index_sets(analysis.identical_sets)
    for paths in merge_sets([*analysis.similar_sets, *list_format_variants(list(entries))]):
        first_paths: dict[str, str] = {}  # by label
        for path in paths:
            split, item = entries[path]
            other_path = first_paths.get(item.label, paths[0])
            first_paths.setdefault(item.label, path)
            other_split, other_item = entries[other_path]
            is_similar = similar_indices.get(path, -1) == similar_indices.get(other_path)
            is_identical = identical_indices.get(path, -1) == identical_indices.get(other_path)
            # A device with a flat response makes a near-duplicate, which its group keeps in one split.
            shares_group = bool(item.group) and item.group == other_item.group
            is_parallel_take = shares_group and item.domain != other_item.domain
            if path == other_path or (is_parallel_take and not is_identical):
                continue
            if is_identical:
                relation = f"has the same {content_noun} as"
            elif is_similar:
                relation = "is a near-duplicate of"
            else:
                relation = "is another format of"
            problem = f"{path} ({split}) {relation} {other_path} ({other_split})"
            if item.label == other_item.label:
                yield problem
            elif is_identical:
                yield f"{problem}, with another label"
            else:
                yield f"{problem}, but has another label and is not linked"


def _sum_item_totals(
    splits: Mapping[str, Sequence[Item]], sizes: Mapping[str, float], media: Media
) -> _Totals:
    tables: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for split, items in splits.items():
        for item in items:
            for kind, name in (("split", split), ("class", item.label), ("domain", item.domain)):
                if name is not None:
                    tables[kind][name].append(sizes.get(item.path, 0))
    return {
        kind: {
            name: {media.noun: len(table[name]), media.size_unit: sum(table[name])}
            for name in (table if kind == "split" else sorted(table))
        }
        for kind, table in tables.items()
    }
