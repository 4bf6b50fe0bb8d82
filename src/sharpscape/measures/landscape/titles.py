"""Wrapping and shortening the titles of surfaces, which may be loss-landscape's long file names."""

import re
from collections.abc import Sequence

import numpy as np

from sharpscape.measures.landscape.panel import Panel

TITLE_WIDTH = 38  # characters in a line above a panel

_AFTER_SEPARATOR = re.compile(r"(?<=[/\\_ ])")


def format_title(panel: Panel, width: int = TITLE_WIDTH) -> str:
    """Return the name, and the progress of a partial surface, in lines of at most `width` characters."""
    is_missing = np.isnan(panel.loss)
    words = [
        word[start : start + width]
        for word in _AFTER_SEPARATOR.split(f"{panel.name} ")
        for start in range(0, len(word), width)
    ]
    if is_missing.any():
        words.append(f"({(~is_missing).sum():,} of {is_missing.size:,} points)")
    lines = [""]
    for word in words:
        if len((lines[-1] + word).rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return "\n".join(line.strip() for line in lines).strip()


def shorten_paths(paths: Sequence[str]) -> list[str]:
    """If a path is longer than a title's line, replace the words that all of them share by an ellipsis."""
    if len(paths) < 2 or max(map(len, paths)) <= TITLE_WIDTH:
        return list(paths)
    word_lists = [_AFTER_SEPARATOR.split(path) for path in paths]
    shared_words = set.intersection(*map(set, word_lists))
    names = []
    for words in word_lists:
        name = "".join("\0" if word in shared_words else word for word in words)
        names.append(re.sub(r"[/\\_ ]?\0+", " … ", name).strip(" …"))
    return names if all(names) and len(set(names)) == len(paths) else list(paths)
