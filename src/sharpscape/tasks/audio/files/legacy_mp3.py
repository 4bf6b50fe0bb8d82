"""Detection of the MP3 files that release 0.1.0 decoded wrongly.

A run's ID depends on its clips' bytes and not on their samples. These files therefore add a flag to it, so
that a run trained on wrong samples is not reused, and the IDs of all other runs are unchanged.
"""

from pathlib import Path

import soundfile

from sharpscape.tasks.audio.files import mp3
from sharpscape.tasks.audio.files.containers import skip_id3_tags
from sharpscape.tasks.audio.files.decoding import Recording

# Samples. Release 0.1.0 read segments in blocks of this size, and libsndfile seeks after each read.
_BLOCK_SIZE = 1 << 18
_PREROLL_FRAME_COUNT = 4  # frames before its target from which libsndfile restarts after a seek
_CODEC_DELAY = 1105  # samples of the first frames that are discarded where a Xing header says so
# Samples before a position whose frames still affect it, through the overlap and the synthesis filter.
_OVERLAP_SIZE = 1280
# Samples. Decoders disagree by up to this on the delay and padding at the two ends of a stream.
_LENGTH_TOLERANCE = 4 * mp3.GRANULE_SIZE


def was_misdecoded(path: Path, recording: Recording, cropped_seconds: float | None) -> bool:
    """Return whether release 0.1.0 decoded the first `cropped_seconds` wrongly. None means all segments."""
    if not recording.is_mp3:
        return False
    used_sample_count = min(recording.seconds, cropped_seconds or recording.seconds) * recording.sample_rate
    if _count_decoded_samples(path) + _LENGTH_TOLERANCE < used_sample_count:
        return True
    return cropped_seconds is None and used_sample_count > _BLOCK_SIZE and _loses_reservoir(path)


def _count_decoded_samples(path: Path) -> int:
    """Return the sample count that libsndfile takes from the Xing header or guesses from the first frame."""
    with path.open("rb") as file:
        skip_id3_tags(file)
        first_frame = file.read(mp3.HEADER_SIZE)
    header = mp3.parse_frame_header(first_frame)
    declared_length = mp3.parse_declared_length(first_frame)
    if header and declared_length and b"VBRI" not in first_frame:  # libsndfile ignores a VBRI header
        return declared_length.frame_count * header.sample_count
    try:
        return soundfile.info(path).frames
    except soundfile.LibsndfileError:
        return 0


def _loses_reservoir(path: Path) -> bool:
    """Return whether a frame at a block's start needs bit reservoir data that a seek does not decode."""
    from sharpscape.tasks.audio.files.streams import open_container, read_packets

    with open_container(path) as container:
        delay = _CODEC_DELAY if container.streams.audio[0].start_time else 0
        parsed_headers = (mp3.parse_frame_header(bytes(packet)) for packet in read_packets(container))
        frames = [header for header in parsed_headers if header]
    frame_size = frames[0].sample_count if frames else 1
    for position in range(_BLOCK_SIZE + delay, len(frames) * frame_size, _BLOCK_SIZE):
        target_index = position // frame_size
        preroll_index = target_index - _PREROLL_FRAME_COUNT
        for index in range((position - _OVERLAP_SIZE) // frame_size, target_index + 1):
            available_size = sum(frame.payload_size for frame in frames[preroll_index:index])
            if frames[index].reservoir_size > available_size:
                return True
    return False
