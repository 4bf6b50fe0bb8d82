"""The [data] section of an audio study, and how the shared dataset code reads recordings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from sharpscape.storage.files import resolve_relative_path
from sharpscape.storage.serialization import Record
from sharpscape.tasks.audio.files.decoding import AUDIO_FILES, sample_headers
from sharpscape.tasks.audio.impulse_responses import read_simulation_record
from sharpscape.tasks.audio.manifests import recognition
from sharpscape.tasks.audio.splits.copies import find_copies
from sharpscape.tasks.audio.splits.signatures import SILENT_DIGEST, read_signatures
from sharpscape.tasks.datasets.content import ContentAnalysis
from sharpscape.tasks.datasets.manifests.published import Recognition
from sharpscape.tasks.datasets.manifests.source import Media, Source

_SECONDS_PER_HOUR = 3600


class AudioMedia(Media):
    file_type = AUDIO_FILES
    noun = "clips"
    content_noun = "audio"
    size_unit = "hours"

    def analyze_files(
        self, root: Path, paths: Sequence[str], near_duplicates: bool, cache_directory: Path | None
    ) -> ContentAnalysis:
        signatures = read_signatures(root, paths, cache_directory)
        digests = signatures.get_field("digest")
        return ContentAnalysis(
            identical_sets=find_copies(signatures, near_duplicates=False),
            similar_sets=find_copies(signatures, near_duplicates),
            sizes={
                path: value / _SECONDS_PER_HOUR for path, value in signatures.get_field("seconds").items()
            },
            errors=signatures.errors,
            warnings={path: "is silent" for path, digest in digests.items() if digest == SILENT_DIGEST},
        )

    def read_extents(self, paths: Sequence[Path]) -> list[float]:
        return [header.seconds for header in sample_headers(paths)]

    def recognize_dataset(self, root: Path) -> Recognition | None:
        return recognition.recognize_dataset(root)

    def recognize_files(self, root: Path, paths: Sequence[str]) -> Recognition | None:
        return recognition.recognize_clips(root, paths)

    def read_unseen_domains(self, root: Path) -> list[str]:
        return read_simulation_record(root).get("unseen", [])

    def is_published_table(self, root: Path, table_path: str) -> bool:
        return recognition.is_published_table(root, table_path)


@dataclass(frozen=True)
class AudioSource(Source):
    media: ClassVar[Media] = AudioMedia()

    impulse_responses: str | None = None  # a directory, for the augmentation `microphones`

    def resolve_paths(self, base_directory: Path, data_directory: Path | None = None) -> Self:
        source = super().resolve_paths(base_directory, data_directory)
        if not self.impulse_responses:
            return source
        directory = resolve_relative_path(base_directory, self.impulse_responses)
        return replace(source, impulse_responses=str(directory))

    def to_record(self) -> Record:
        record = super().to_record()
        if self.impulse_responses:
            record["impulse_responses"] = self.impulse_responses
        return record

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return replace(super().from_record(record), impulse_responses=record.get("impulse_responses"))
