"""Detection of one take that was recorded on several devices, from paths that differ only in the domain."""

import operator
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from statistics import median

from sharpscape.core.errors import InputError
from sharpscape.tasks.datasets.components import merge_linked_names
from sharpscape.tasks.datasets.manifests.source import Media
from sharpscape.tasks.datasets.manifests.tables import ManifestRow

_MAX_COMPARED_PAIRS = 30  # pairs of files whose headers are read, which is enough for a median
_MAX_DEVICE_COUNT = 30  # more distinct names than this identify recordings and not devices; empirical
# The smaller extent over the larger. Two devices record one take at nearly the same length, whereas two
# people who say the same word differ by more. Empirical.
_MIN_LENGTH_RATIO = 0.85
_MAX_SHORT_NAME_LENGTH = 3  # characters. A device's name this short also occurs by chance inside other words
# Mean files for each pair of a name and a class. A name that does not repeat identifies a file, not a device.
_MIN_TAKES_PER_DEVICE = 2


class MaybeParallelError(InputError):
    """Files in different splits may be one take. The user must set `parallel` to decide."""


def strip_leading_zeros(name: str) -> str:
    """Strip the leading zeros of every number in `name`, so that 7, 007 and 0007 compare as equal."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", name)


def assign_takes_as_groups(rows: list[ManifestRow], numbers_as_text: bool = False) -> list[ManifestRow]:
    """Return `rows` with each take as a group. With `numbers_as_text`, 7 and 007 are two takes."""
    device_rows = _infer_devices(rows, numbers_as_text)
    if _has_group_across_domains(device_rows, numbers_as_text):
        return rows
    takes = _get_take_names(device_rows, numbers_as_text)
    if not _has_group_across_domains(_set_groups(device_rows, takes), numbers_as_text):
        raise InputError("data.parallel is set but no two devices' names match; name each take as a group")
    return _set_groups(rows, takes)


def check_parallel_recording_leakage(
    root: Path, rows: Sequence[ManifestRow], splits: Mapping[str, str], media: Media
) -> None:
    """Raise `MaybeParallelError` if one take seems to lie in two splits. `splits` has each path's split."""
    pairs = list_parallel_takes(root, rows, splits, media)
    if pairs:
        raise MaybeParallelError(
            f"{' and '.join(pairs[0])} may be one original in two domains, and would lie in two splits; "
            "under [data] in a study file, set parallel = true to keep such files together, or false if they "
            "are unrelated (init writes one, with --parallel or --no-parallel)"
        )


def list_parallel_takes(
    root: Path, rows: Sequence[ManifestRow], splits: Mapping[str, str], media: Media
) -> list[list[str]]:
    """Return the pairs of paths in different splits that seem to be one take on two devices."""
    rows = _infer_devices(rows, numbers_as_text=False)
    if len({row["domain"] for row in rows}) < 2 or _has_group_across_domains(rows, numbers_as_text=False):
        return []
    first_rows: dict[tuple[str, str], ManifestRow] = {}
    pairs = []
    for row, take in zip(rows, _get_take_names(rows, numbers_as_text=False), strict=True):
        if row["path"] in splits:
            first_row = first_rows.setdefault((row["label"], take), row)
            if first_row["domain"] != row["domain"] and splits[first_row["path"]] != splits[row["path"]]:
                pairs.append([first_row["path"], row["path"]])
    sampled_pairs = pairs[:: 1 + len(pairs) // _MAX_COMPARED_PAIRS]
    if any(len({strip_leading_zeros(Path(path).stem) for path in pair}) == 1 for pair in sampled_pairs):
        return pairs
    # If the domain is part of the name, a shared number may be a coincidence. Different extents show that.
    ratios = []
    for pair in sampled_pairs:
        extents = media.read_extents([root / path for path in pair])
        if len(extents) == 2:
            ratios.append(min(extents) / (max(extents) or 1))
    return pairs if ratios and median(ratios) >= _MIN_LENGTH_RATIO else []


def _get_take_names(rows: Sequence[ManifestRow], numbers_as_text: bool) -> list[str]:
    """Return each file's group, or else its class and path, without the words common to its domain."""
    row_words = []
    words_by_domain = defaultdict(list)
    for row in rows:
        name = _get_group_or_stem(row)
        if len(row["domain"]) > _MAX_SHORT_NAME_LENGTH:  # it may adjoin the next word without a separator
            name = name.replace(row["domain"].lower(), " ")
        row_words.append(_count_words(name) - _count_words(row["label"]))
        words_by_domain[row["domain"]].append(row_words[-1])
    shared_words = {domain: reduce(operator.and_, words) for domain, words in words_by_domain.items()}

    takes = []
    first_takes: dict[tuple[str, ...], str] = {}
    links = []
    for row, all_words in zip(rows, row_words, strict=True):
        prefix = [] if "group" in row else [row["label"]]
        words = list((all_words - shared_words[row["domain"]]).elements())
        takes.append(" ".join([*prefix, *sorted(words)]))
        # The numbers stay in order here, or session 1 take 002 would be session 2 take 001.
        numbers = map(strip_leading_zeros, filter(str.isdecimal, words))
        key = (*prefix, *sorted(word for word in words if not word.isdecimal()), *numbers)
        if first_takes.setdefault(key, takes[-1]) != takes[-1]:
            links.append((first_takes[key], takes[-1]))
    merged_takes = {} if numbers_as_text else merge_linked_names(links)
    return [merged_takes.get(take, take) for take in takes]


def _infer_devices(rows: Sequence[ManifestRow], numbers_as_text: bool) -> Sequence[ManifestRow]:
    """Give rows without a domain a device name: the words of the path other than the class and the take."""
    if "domain" in rows[0]:
        return rows
    row_words = [
        _count_words(_get_group_or_stem(row)) - _count_words(f"{row['label']} {row.get('split', '')}")
        for row in rows
    ]
    alphabetic_words = [filter(str.isalpha, words) for words in row_words]
    # Devices may be numbered too. Then a name's rarest number is the take, and the other words the device.
    word_counts = Counter(word for words in row_words for word in words)
    numbered_device_words = [
        words - Counter([min(filter(str.isdecimal, words), key=word_counts.__getitem__, default="")])
        for words in row_words
    ]
    return max(
        _set_domains(rows, alphabetic_words),
        _set_domains(rows, numbered_device_words),
        key=partial(_count_parallel_items, numbers_as_text=numbers_as_text),
    )


def _set_domains(rows: Sequence[ManifestRow], row_words: Sequence[Iterable[str]]) -> list[ManifestRow]:
    """Set each row's words as its domain if several classes have them. Otherwise they name a subclass."""
    names = [" ".join(sorted(words)) for words in row_words]
    class_counts = Counter(name for name, _ in set(zip(names, (row["label"] for row in rows), strict=True)))
    has_several_takes = len(rows) >= _MIN_TAKES_PER_DEVICE * class_counts.total()
    devices = set()
    if has_several_takes and len(class_counts) <= _MAX_DEVICE_COUNT:
        devices = {name for name, count in class_counts.items() if count > 1}
    return [row | {"domain": name if name in devices else ""} for row, name in zip(rows, names, strict=True)]


def _count_parallel_items(rows: Sequence[ManifestRow], numbers_as_text: bool) -> int:
    domains_by_take = defaultdict(list)
    if len({row["domain"] for row in rows}) > 1:
        for row, take in zip(rows, _get_take_names(rows, numbers_as_text), strict=True):
            domains_by_take[row["label"], take].append(row["domain"])
    return sum(len(domains) for domains in domains_by_take.values() if len(set(domains)) > 1)


def _get_group_or_stem(row: ManifestRow) -> str:
    return (row.get("group") or posixpath.splitext(row["path"])[0]).lower()


def _count_words(name: str) -> Counter[str]:
    return Counter(re.findall(r"\d+|[^\W\d_]+", name.lower()))


def _has_group_across_domains(rows: Sequence[ManifestRow], numbers_as_text: bool) -> bool:
    pairs = {(row["group"], row["domain"]) for row in rows if "group" in row}
    if not numbers_as_text:
        pairs = {(strip_leading_zeros(group), domain) for group, domain in pairs}
    return len(pairs) > len({group for group, _ in pairs})


def _set_groups(rows: Sequence[ManifestRow], groups: list[str]) -> list[ManifestRow]:
    return [row | {"group": group} for row, group in zip(rows, groups, strict=True)]
