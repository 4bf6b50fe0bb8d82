"""Assignment of files to training, validation and test. A unit of related files is never divided."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import Field

from sharpscape.core.errors import InputError, format_suggestion, format_truncated_list
from sharpscape.core.validation import PositiveFloat, validate_value
from sharpscape.storage.csv_reading import normalize_heading
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.tasks.datasets.manifests import layouts
from sharpscape.tasks.datasets.manifests.source import Selection, SplitSettings
from sharpscape.tasks.datasets.manifests.tables import ManifestRow

_SETTING_NAMES = {"test": "data.test", "valid": "data.validation"}
_Fraction = Annotated[PositiveFloat, Field(lt=1)]


class Splitter:
    """Moves files from `remaining_paths` into splits. Files are identified by their paths."""

    def __init__(
        self, rows: Sequence[ManifestRow], units: Mapping[str, str], unseen_domains: set[str]
    ) -> None:
        """`units` maps each path to the name of the set of files that must share its split."""
        self._rows = {row["path"]: row for row in rows}
        self._units = units
        self.remaining_paths = sorted(row["path"] for row in rows if row.get("domain") not in unseen_domains)
        self._marks = {path: layouts.get_split_mark(self._rows[path]) for path in self.remaining_paths}

    def take_split(self, split: str, selection: Selection | None, default_fraction: float) -> list[str]:
        """Remove and return the files marked as `split`, or those of `selection`, or a default fraction."""
        setting = _SETTING_NAMES[split]
        paths = {path for path in self.remaining_paths if self._marks[path] == split}
        if paths and selection is not None:
            raise InputError(f"the data already marks its {split} files; remove {setting}")
        if isinstance(selection, Mapping):
            paths = self._select_by_fields(setting, selection)
        elif selection is not None:
            fraction = validate_value(f"the fraction {setting}", selection, _Fraction)
            paths = self._select_fraction(fraction, salt=split)
        elif not paths and default_fraction:
            paths = self._select_fraction(default_fraction, salt=split)
        self.remaining_paths = [path for path in self.remaining_paths if path not in paths]
        return sorted(paths)

    def take_fold(self, split: str, folds: Mapping[str, int], fold: int) -> list[str]:
        """Remove and return the files that `folds`, which is keyed by path, assigns to `fold`."""
        if split in self._marks.values():
            raise InputError(f"the data already marks its {split} files; remove data.folds")
        paths = [path for path in self.remaining_paths if folds[path] == fold]
        self.remaining_paths = [path for path in self.remaining_paths if folds[path] != fold]
        return paths

    def take_overlap(self, paths: Sequence[str]) -> list[str]:
        """Remove and return the remaining files that share a unit with any of `paths`."""
        units = {self._units[path] for path in paths}
        overlap = [path for path in self.remaining_paths if self._units[path] in units]
        self.remaining_paths = [path for path in self.remaining_paths if self._units[path] not in units]
        return overlap

    def _select_by_fields(self, setting: str, selection: Mapping[str, Sequence[str | int]]) -> set[str]:
        paths = set(self.remaining_paths)
        field_names = next(iter(self._rows.values()))
        for name, values in selection.items():
            field = normalize_heading(name)
            if field not in field_names:
                raise InputError(f"{setting} names no field {name!r}; {format_suggestion(name, field_names)}")
            requested_values = {_normalize_value(str(value)) for value in values}
            present_values = {_normalize_value(row[field]) for row in self._rows.values()}
            missing_values = sorted(requested_values - present_values)
            if missing_values:
                raise InputError(
                    f"{setting}: no file has {name} {format_truncated_list(missing_values)}; correct or "
                    "remove that"
                )
            paths = {path for path in paths if _normalize_value(self._rows[path][field]) in requested_values}
        if not paths:
            raise InputError(f"{setting} matches no file of a seen domain; correct it")
        return paths

    def _select_fraction(self, fraction: float, salt: str) -> set[str]:
        """Select about `fraction` of each class, in whole units, but never all of a class or a domain.

        Units are visited in the order of a hash of their names, so the result depends on no seed or machine.
        """
        marked_units = {self._units[path] for path in self.remaining_paths if self._marks[path] != "train"}
        rows = [self._rows[path] for path in self.remaining_paths if self._units[path] not in marked_units]
        rows_by_unit = defaultdict(list)
        for row in rows:
            rows_by_unit[self._units[row["path"]]].append(row)
        class_sizes = Counter(row["label"] for row in rows)
        remaining_domain_counts = Counter(row.get("domain") for row in rows)
        selected_counts: Counter[str] = Counter()
        paths: set[str] = set()
        for unit in sorted(rows_by_unit, key=lambda unit: compute_fingerprint([salt, unit])):
            label_counts = Counter(row["label"] for row in rows_by_unit[unit])
            domain_counts = Counter(row.get("domain") for row in rows_by_unit[unit])
            # Not negative if adding the unit leaves its classes at least as close to their target sizes.
            shortfall = sum(
                fraction * class_sizes[label] - selected_counts[label] - count / 2
                for label, count in label_counts.items()
            )
            is_needed = shortfall >= 0 or not any(selected_counts[label] for label in label_counts)
            empties_class = any(
                selected_counts[label] + count == class_sizes[label] for label, count in label_counts.items()
            )
            empties_domain = any(
                count >= remaining_domain_counts[domain] for domain, count in domain_counts.items()
            )
            if is_needed and not empties_class and not empties_domain:
                paths.update(row["path"] for row in rows_by_unit[unit])
                selected_counts.update(label_counts)
                remaining_domain_counts.subtract(domain_counts)
        return paths


def get_unseen_domains(source: SplitSettings, rows: Sequence[ManifestRow]) -> set[str]:
    """Return the domains in `source.unseen`. Raise `InputError` if no file has one of them."""
    names = [source.unseen] if isinstance(source.unseen, str | int) else source.unseen
    domains = sorted({row["domain"] for row in rows if row.get("domain")})
    for name in map(str, names):
        if not domains:
            raise InputError("data.unseen is set but the files have no domain; add that column or field")
        if name not in domains:
            raise InputError(f"no file has the unseen domain {name!r}; {format_suggestion(name, domains)}")
    return set(map(str, names))


def _normalize_value(value: str) -> str:
    """Strip a number's leading zeros, so that 7 in a study file matches 007 in a file name."""
    return str(int(value)) if value.isdecimal() else value
