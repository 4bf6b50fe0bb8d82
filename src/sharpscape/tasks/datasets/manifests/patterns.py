"""Reading the fields of files from their paths, by a pattern such as '{label}_{domain}_{index}.wav'."""

import posixpath
import re
from collections.abc import Collection, Sequence

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.storage.csv_reading import normalize_heading
from sharpscape.tasks.datasets.manifests.tables import ManifestRow, match_headings

ANY_DIRECTORIES = "**/"

_DIGIT_BOUNDARY = r"(?:(?<=\d)(?=\D)|(?<=\D)(?=\d))"


def match_pattern(paths: Sequence[str], pattern: str, extensions: Collection[str]) -> list[ManifestRow]:
    """Return a row for each path, with the fields that `pattern` names in braces.

    The pattern matches the end of a path, or the whole path if it contains `**/`. Where a name has more
    separators than the pattern, the field with a star, '{label*}', takes them. Two adjacent fields without a
    star are divided where digits start or end. Each of `extensions` matches any extension.
    """
    template = pattern.replace("\\", "/")
    stem, extension = posixpath.splitext(template)
    parts = re.split(r"\{(\w+\*?)\}", stem if extension.lower() in {*extensions, ".*"} else template)
    literals = parts[::2]
    starred = [part.endswith("*") for part in parts[1::2]]
    names = [normalize_heading(part.removesuffix("*")) for part in parts[1::2]]
    if len(set(names)) < len(names) or "path" in names:
        raise InputError(f"the pattern {pattern!r} must name each field once, and none of them 'path'")

    regex = _compile_regex(literals, starred, greedy=any(starred))
    matches = {path: regex.fullmatch(path) for path in paths}
    unmatched_paths = [path for path, match in matches.items() if not match]
    if unmatched_paths:
        raise InputError(
            f"{len(unmatched_paths):,} files do not fit the pattern {pattern!r}: "
            f"{format_truncated_list(unmatched_paths)}"
        )
    values = {path: match.groups() for path, match in matches.items() if match}

    # A path is unambiguous if the shortest and the longest matches of its fields agree.
    greedy_regex = _compile_regex(literals, starred, greedy=True)
    greedy_matches = filter(None, map(greedy_regex.fullmatch, paths))
    ambiguous_paths = [match.string for match in greedy_matches if match.groups() != values[match.string]]
    if ambiguous_paths:
        raise InputError(
            f"{len(ambiguous_paths):,} names fit the pattern in several ways "
            f"({format_truncated_list(ambiguous_paths, 3)}); "
            "put a star on the field that may hold the separator, as in {label*}"
        )
    headings = match_headings(names)
    rows = [dict(zip(names, values[path], strict=True)) | {"path": path} for path in paths]
    return [row | {field: row[heading] for field, heading in headings.items()} for row in rows]


def _compile_regex(literals: list[str], starred: list[bool], greedy: bool) -> re.Pattern[str]:
    """`literals` surround the fields. `greedy` applies to the starred fields, or to all if none is."""
    regex = "" if any(ANY_DIRECTORIES in literal for literal in literals) else "(?:.*/)?"
    for index, literal in enumerate(literals):
        regex += "(?:.*/)?".join(map(re.escape, literal.split(ANY_DIRECTORIES)))
        if index == len(starred):
            break
        if index and not (literal or starred[index - 1] or starred[index]):
            regex += _DIGIT_BOUNDARY
        is_greedy = greedy and (starred[index] or not any(starred))
        regex += "([^/]+)" if is_greedy else "([^/]+?)"
    return re.compile(regex + r"\.\w+")
