"""The leading words of file names, which may be the class where the names have no common fields."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from sharpscape.core.errors import InputError
from sharpscape.tasks.datasets.manifests.layouts import SPLITS, get_extension, get_stem
from sharpscape.tasks.datasets.manifests.path_fields import SEPARATORS, could_be_class
from sharpscape.tasks.datasets.manifests.patterns import match_pattern

_WORD_REGEX = re.compile(r"[^\W\d_]+")
# The fraction of the files whose leading word must occur in several directories. It is above the 38% that
# random hexadecimal names reach with words of two or more letters.
_MIN_REPEATING_FRACTION = 0.5


def find_repeating_words(paths: Sequence[str]) -> list[str]:
    """Return the leading words that occur in several directories, if they cover most files like classes.

    A name's leading word is its first word that is neither in all names nor in its directory path.
    """
    name_words = [_WORD_REGEX.findall(get_stem(path).lower()) for path in paths]
    common_words = set(name_words[0]).intersection(*name_words)
    entries = []
    for path, words in zip(paths, name_words, strict=True):
        directory = posixpath.dirname(path)
        directory_words = _WORD_REGEX.findall(directory.lower())
        distinctive_words = (
            word for word in words if word not in common_words and word not in directory_words
        )
        entries.append((next(distinctive_words, ""), directory))
    directory_counts = Counter(word for word, _ in set(entries))
    repeating_words = [
        word for word, _ in entries if directory_counts[word] > 1 and not _is_single_letter(word)
    ]
    if len(repeating_words) <= _MIN_REPEATING_FRACTION * len(paths) or SPLITS.keys() >= set(repeating_words):
        return []
    return sorted(set(repeating_words)) if could_be_class(repeating_words) else []


def find_leading_pattern(paths: Sequence[str]) -> tuple[str, list[str]] | None:
    """Return a pattern that reads the names' start, up to a number, as the class; and its classes."""
    for name_pattern in _generate_name_patterns([get_stem(path) for path in paths]):
        pattern = "{domain}/" + name_pattern + get_extension(paths[0])
        with suppress(InputError):
            labels = [row["label"] for row in match_pattern(paths, pattern, [get_extension(paths[0])])]
            if could_be_class(labels) and not any(re.search(r"\d", label) for label in set(labels)):
                return pattern, sorted(set(labels))
    return None


def _generate_name_patterns(stems: Sequence[str]) -> Iterator[str]:
    """Yield patterns that start with the label, for each separator with the longest label first."""
    for separator in SEPARATORS:
        for field_count in range(1, min(stem.count(separator) for stem in stems) + 1):
            yield separator.join(["{label*}", *(f"{{part{index + 2}}}" for index in range(field_count))])
        yield "{label}" + separator + "{name*}"


def _is_single_letter(word: str) -> bool:
    """Return whether `word` is empty or one ASCII letter. One Chinese character may be a word."""
    return len(word) < 2 and word.isascii()
