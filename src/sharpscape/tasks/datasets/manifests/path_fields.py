"""The fields that all paths of a dataset share, and a pattern for each field that could be the class."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sharpscape.tasks.datasets.manifests import layouts
from sharpscape.tasks.datasets.manifests.patterns import ANY_DIRECTORIES

SEPARATORS = "-_ "  # of the fields in a file name

_MIN_MEAN_CLASS_SIZE = 2  # files; a field whose values repeat less often names files, not classes
_FOLD_REGEX = re.compile(r"fold[-_ ]?\d+", re.IGNORECASE)
_SEPARATOR_REGEXES = ("([-_ ])", "(_)", "(-)", "( )")  # ways to divide a file name into fields, finest first
# Where names have different numbers of separators, only a number at either end is a separate field.
_NUMBERED_NAME_REGEXES = (r"^(.+)([-_ ])(\d+)$", r"^(\d+)([-_ ])(.+)$")
# Text and a number without a separator, as in tram0042 and 0042tram.
_ADJACENT_REGEXES = (re.compile(r"(?P<text>\D+)(\d+)"), re.compile(r"(\d+)(?P<text>\D+)"))


@dataclass(frozen=True)
class PathField:
    values: tuple[str, ...]  # one for each file
    terminator: str  # the text between this field and the next
    is_directory: bool = False
    is_starred: bool = False  # its values contain the separator

    @cached_property
    def distinct_values(self) -> frozenset[str]:
        return frozenset(self.values)

    @property
    def is_numbered(self) -> bool:
        return all(re.search(r"\d", value) for value in self.distinct_values)


@dataclass(frozen=True)
class ClassField:
    pattern: str  # a pattern that reads this field as the class
    classes: list[str]
    is_directory: bool
    # The outermost directory level that varies, besides splits and folds, in paths of equal depth.
    is_top_directory: bool = False
    is_default: bool = False  # reading a directory per class gives the same fields as `pattern`


def could_be_class(values: Sequence[str]) -> bool:
    return 2 <= len(set(values)) <= len(values) / _MIN_MEAN_CLASS_SIZE


def find_class_fields(paths: Sequence[str]) -> list[ClassField]:
    """Return every field of `paths` that could be the class, from left to right."""
    extension = layouts.get_extension(paths[0])
    path_parts = [path.split("/") for path in sorted({posixpath.splitext(path)[0] for path in paths})]
    directory_columns = zip(*(parts[:-1] for parts in path_parts), strict=False)
    fields = [PathField(values, "/", is_directory=True) for values in directory_columns]
    has_uneven_depth = len(set(map(len, path_parts))) > 1
    if has_uneven_depth and fields:
        fields[-1] = replace(fields[-1], terminator="/" + ANY_DIRECTORIES)
    fields += _split_names([parts[-1] for parts in path_parts])

    fixed_roles = _find_fixed_roles(fields)
    directories = PathField(tuple("/".join(parts[:-1]) for parts in path_parts), "/", is_directory=True)
    candidate_indices = _find_candidate_indices(fields, fixed_roles, directories)
    class_fields = []
    for index in candidate_indices:
        field = fields[index]
        roles = fixed_roles | {index: "label"} | _find_dependent_roles(fields, index, candidate_indices)
        outer_indices = set(range(index)) - fixed_roles.keys()
        is_outermost = all(len(fields[other].distinct_values) == 1 for other in outer_indices)
        class_fields.append(
            ClassField(
                _format_pattern(fields, roles) + extension,
                sorted(field.distinct_values),
                field.is_directory,
                is_top_directory=field.is_directory and is_outermost and not has_uneven_depth,
                is_default=field.is_directory and roles in ({0: "label"}, {0: "split", 1: "label"}),
            )
        )
    if has_uneven_depth and any(fields[index].is_directory for index in candidate_indices):
        innermost_names = sorted({parts[-2] for parts in path_parts})
        class_fields.append(ClassField("{label}/{name}" + extension, innermost_names, is_directory=True))
    return class_fields


def _split_names(names: list[str]) -> list[PathField]:
    """Return the fields of the finest division that gives all `names` the same separators."""
    for name_parts in _generate_name_splits(names):
        separators = {tuple(parts[1::2]) for parts in name_parts}
        if len(separators) == 1 and len(name_parts[0]) > 1 and all(map(all, name_parts)):
            break
    else:
        return _split_at_digits(PathField(tuple(names), ""))
    terminators = [*name_parts[0][1::2], ""]
    columns = zip(*(parts[::2] for parts in name_parts), strict=True)
    fields = []
    for values, terminator in zip(columns, terminators, strict=True):
        is_starred = any(separator in value for separator in set(terminators) - {""} for value in set(values))
        field = PathField(values, terminator, is_starred=is_starred)
        fields += [field] if is_starred else _split_at_digits(field)
    return fields


def _generate_name_splits(names: list[str]) -> Iterator[list[list[str]]]:
    """For each way to divide the names, yield the alternating fields and separators of each name."""
    for regex in _SEPARATOR_REGEXES:
        yield [re.split(regex, name) for name in names]
    for regex in _NUMBERED_NAME_REGEXES:
        yield [re.split(regex, name)[1:-1] for name in names]


def _split_at_digits(field: PathField) -> list[PathField]:
    """Divide a field such as tram0042 in two, if its text could be the class of its numbered values."""
    for regex in _ADJACENT_REGEXES:
        matches = {match.string: match for match in map(regex.fullmatch, field.distinct_values) if match}
        texts = [match["text"] for match in matches.values()]
        if len(matches) == len(field.distinct_values) and could_be_class(texts):
            first, second = zip(*(matches[value].groups() for value in field.values), strict=True)
            return [PathField(first, ""), PathField(second, field.terminator)]
    return [field]


def _find_fixed_roles(fields: list[PathField]) -> dict[int, str]:
    """Return, by index, the roles that a field's values imply: `train` and `test`, or `fold1` and `fold2`."""
    predicates: dict[str, Callable[[str], object]] = {
        "split": lambda value: value.lower() in layouts.SPLITS,
        "fold": _FOLD_REGEX.fullmatch,
    }
    roles = {}
    for role, predicate in predicates.items():
        for index, field in enumerate(fields):
            if len(field.distinct_values) > 1 and all(map(predicate, field.distinct_values)):
                roles[index] = role
                break
    return roles


def _find_candidate_indices(
    fields: list[PathField], fixed_roles: dict[int, str], directories: PathField
) -> list[int]:
    """Return the indices of the fields that could be the class, except repeats of an earlier field.

    A number that counts the files of each directory is a serial number. Where no directory could be the
    class, it may be the class itself, as in alice_0.wav.
    """
    unnumbered = [field for field in (directories, *fields) if field.is_directory or not field.is_numbered]
    indices: list[int] = []
    for index, field in enumerate(fields):
        if index in fixed_roles or not could_be_class(field.values):
            continue
        is_serial_number = (
            any(fields[other].is_directory for other in indices)
            and field not in unnumbered
            and _count_combinations([*unnumbered, field]) == len(field.values)
        )
        earlier_fields = [fields[other] for other in (*fixed_roles, *indices)]
        is_repeat = any(
            _determines_field(field, other) and _determines_field(other, field) for other in earlier_fields
        )
        if not (is_serial_number or is_repeat):
            indices.append(index)
    return indices


def _find_dependent_roles(fields: list[PathField], label_index: int, indices: list[int]) -> dict[int, str]:
    """Return roles by index: a field nested in the classes is the group, and a crossed one the domain."""
    label = fields[label_index]
    roles: dict[str, int] = {}
    for index in sorted(
        set(indices) - {label_index}, key=lambda index: (len(fields[index].distinct_values), index)
    ):
        field = fields[index]
        is_named = field.is_directory or not any(map(str.isdecimal, field.distinct_values))
        if _determines_field(field, label):
            roles.setdefault("group", index)
        elif is_named and not _determines_field(label, field):
            roles.setdefault("domain", index)
    return {index: role for role, index in roles.items()}


def _format_pattern(fields: list[PathField], roles: dict[int, str]) -> str:
    """Return the pattern without its extension. Omit outer directories, or the name, that have no role."""
    is_anchored = any(ANY_DIRECTORIES in field.terminator for field in fields)
    directory_count = sum(field.is_directory for field in fields)
    start = 0 if is_anchored else min(*roles, directory_count)
    stop = len(fields) if max(roles) >= directory_count else directory_count
    pattern = ""
    for index in range(start, stop):
        star = "*" if fields[index].is_starred else ""
        pattern += "{" + roles.get(index, f"part{index + 1}") + star + "}" + fields[index].terminator
    return pattern if stop == len(fields) else pattern + "{name}"


def _determines_field(field: PathField, other: PathField) -> bool:
    """Return whether files with one value of `field` all have one value of `other`."""
    return _count_combinations([field, other]) == len(field.distinct_values)


def _count_combinations(fields: Iterable[PathField]) -> int:
    return len(set(zip(*(field.values for field in fields), strict=True)))
