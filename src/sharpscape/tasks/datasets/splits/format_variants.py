"""Files whose paths differ only in their format, such as x.wav and x.mp3, which are copies by name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from sharpscape.tasks.datasets.components import merge_sets
from sharpscape.tasks.datasets.manifests.layouts import get_extension, get_stem


def list_format_variants(paths: Sequence[str]) -> list[list[str]]:
    """Return the sets of paths that differ only in their extension, and in directories named after it."""
    extensions = {path: get_extension(path) for path in paths}
    if len(set(extensions.values())) < 2:
        return []
    paths_by_key = defaultdict(list)
    for path, extension in extensions.items():
        directory = posixpath.dirname(path)
        for key_directory in {directory, _remove_format_name(directory, extension)}:
            paths_by_key[key_directory, get_stem(path)].append(path)
    return merge_sets(
        variants for variants in paths_by_key.values() if len({extensions[path] for path in variants}) > 1
    )


@cache
def _remove_format_name(directory: str, extension: str) -> str:
    """For the extension .wav, remove it from names such as wav, wavs, wav_16k, clips_wav and AudioWAV."""
    format_name = re.escape(extension.removeprefix(".")) + "s?"
    regex = re.compile(rf"^{format_name}[-_. ]|[-_. ]?{format_name}$", re.IGNORECASE)
    return "/".join(filter(None, (regex.sub("", name) for name in directory.split("/"))))
