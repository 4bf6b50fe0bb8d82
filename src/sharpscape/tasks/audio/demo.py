"""The data and study file of `sharpscape demo`: a small study on generated scenes."""

import logging
from importlib.resources import files
from pathlib import Path

from sharpscape.storage.files import write_atomically
from sharpscape.storage.outputs import FileSignature, reject_foreign_files, require_writable
from sharpscape.tasks.audio.synthetic import write_scenes

logger = logging.getLogger(__name__)

_STUDY_FILENAME = "demo.toml"
_MANIFEST_SIGNATURE = FileSignature(rb"filename\tscene_label[^\n]*\naudio/airport-town-\d+-0-a\.wav\t")
_CLIP_PATTERN = "audio/*-town-*.wav"


def prepare_demo(output_directory: Path) -> Path:
    """Write the recordings and the study file, unless they exist, and return the study file."""
    scenes_directory = output_directory / "scenes"
    manifest_path = scenes_directory / "meta.csv"
    if not _MANIFEST_SIGNATURE.matches_file(manifest_path):
        require_writable(manifest_path)
        reject_foreign_files([path for path in sorted(scenes_directory.rglob("[!.]*")) if _is_foreign(path)])
        logger.info("Generating scenes in %s", scenes_directory)
        write_scenes(scenes_directory)
    study_file = output_directory / _STUDY_FILENAME
    if not study_file.exists():
        with write_atomically(study_file) as partial_path:
            partial_path.write_bytes((files(__package__) / _STUDY_FILENAME).read_bytes())
    return study_file


def _is_foreign(path: Path) -> bool:
    """Return whether `path` is a file that an interrupted `write_scenes` cannot have left."""
    return path.is_file() and not (path.match(_CLIP_PATTERN) or _MANIFEST_SIGNATURE.matches_file(path))
