"""Decoding with PyAV: MP3, the MP4 family, and whatever else libsndfile reads wrongly or not at all."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from sharpscape.core.errors import InputError
from sharpscape.tasks.audio.files import mp3
from sharpscape.tasks.audio.files.containers import NoSamplesError, TruncatedError, skip_id3_tags

# FFmpeg chooses a demuxer by a file's contents, and those of playlists would open other files and URLs.
_CONTAINER_OPTIONS = {
    "format_whitelist": "aac,amr,asf,caf,flac,matroska,mov,mp3,ogg,wav,wv",
    "protocol_whitelist": "file",
}
_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
# Codec frames that are converted together, so that NumPy's overhead for each call is negligible.
_FRAMES_PER_BLOCK = 16
_ID3V1_SIZE = 128  # bytes of the tag that may follow an MP3's last frame
# Samples by which an MP3 may be shorter than its header declares: the codec's delay and padding. Empirical.
_MAX_MISSING_SAMPLE_COUNT = 8 * mp3.GRANULE_SIZE


class StreamDecoder:
    """Decodes the first audio stream of a file to mono samples."""

    def __init__(self, path: Path, container: InputContainer) -> None:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise InputError("has no audio stream that can be decoded")
        self.is_mp3 = container.streams.audio[0].codec_context.name.startswith("mp3")
        self.seconds, declared_seconds = _read_duration(path, container)
        frames = _decode_frames(container, self.is_mp3)
        first_frame = next(frames, None)
        if first_frame is None:
            raise NoSamplesError
        self.sample_rate = first_frame.sample_rate  # the header of an HE-AAC stream gives half of it
        self._blocks = _convert_to_blocks(itertools.chain([first_frame], frames), self.sample_rate)
        if self.is_mp3:  # its decoder skips corrupt data without an error
            min_sample_count = declared_seconds * self.sample_rate - _MAX_MISSING_SAMPLE_COUNT
            self._blocks = _require_sample_count(self._blocks, min_sample_count)
        self._remainder: NDArray[np.float32] = np.empty(0, np.float32)

    def read(self, sample_count: int | None = None) -> NDArray[np.float32]:
        blocks = [self._remainder]
        available_count = len(self._remainder)
        while sample_count is None or available_count < sample_count:
            block = next(self._blocks, None)
            if block is None:
                break
            blocks.append(block)
            available_count += len(block)
        samples = np.concatenate(blocks)
        requested_samples = samples[:sample_count]
        self._remainder = samples[len(requested_samples) :]
        return requested_samples


@contextmanager
def open_container(path: Path, demuxer: str | None = None) -> Iterator[InputContainer]:
    """Open `path`. FFmpeg's errors, also in the `with` block, become an `InputError` that omits the path.

    Passing `demuxer` halves the time to open a file, because FFmpeg then does not probe its format.
    """
    try:
        # The prefix keeps a colon in the path from naming a protocol.
        with av.open(f"file:{path}", format=demuxer, container_options=_CONTAINER_OPTIONS) as container:
            yield container
    except av.FFmpegError as error:
        raise InputError(f"cannot be read as audio ({error.strerror})") from None


def read_packets(container: InputContainer) -> Iterator["av.Packet[av.AudioStream]"]:
    """Return the undecoded packets of the first audio stream."""
    return (packet for packet in container.demux(audio=0) if packet.size)


def sum_packet_seconds(path: Path) -> float:
    """Return the total duration of the file's packets, whatever its header declares."""
    with open_container(path) as container:
        duration = sum(packet.duration or 0 for packet in read_packets(container))
        return float(duration * (container.streams.audio[0].time_base or 0))


def _read_duration(path: Path, container: InputContainer) -> tuple[float, float]:
    """Return the file's seconds, and those of them that its header declares.

    The first is the header's duration if that is exact, and otherwise the sum over the undecoded packets.
    """
    stream = container.streams.audio[0]
    declared_length = None
    is_exact = container.format.name.startswith("mov")
    if container.format.name == "mp3":
        with path.open("rb") as file:
            audio_size = path.stat().st_size - skip_id3_tags(file)
            declared_length = mp3.parse_declared_length(file.read(mp3.HEADER_SIZE))
        is_exact = declared_length is not None and audio_size - declared_length.size in (0, _ID3V1_SIZE)
    if is_exact and stream.duration and stream.time_base:
        seconds = float(stream.duration * stream.time_base)
        return seconds, seconds

    packet_count = 0
    duration = 0
    last_packet = None
    with open_container(path, container.format.name.partition(",")[0]) as second_container:
        for packet in read_packets(second_container):
            packet_count += 1
            duration += packet.duration or 0
            last_packet = packet
    # Encoders differ on whether the frame of the Xing header counts.
    if declared_length is not None and packet_count + 1 < declared_length.frame_count:
        raise TruncatedError
    if last_packet is not None and _is_partial_packet(last_packet, container):
        raise TruncatedError("ends in the middle of a frame, so it is truncated")
    seconds = float(duration * (stream.time_base or 0))
    declared_frame_count = min(declared_length.frame_count, packet_count) if declared_length else 0
    return seconds, seconds * declared_frame_count / max(packet_count, 1)


def _is_partial_packet(packet: "av.Packet[av.AudioStream]", container: InputContainer) -> bool:
    """Return whether `packet` is shorter than its frame header declares. Only ADTS and MP3 have one."""
    data = bytes(packet)
    if container.format.name == "aac":  # ADTS has the frame's size in 13 bits
        return data.startswith(b"\xff") and len(data) < int.from_bytes(data[3:6]) >> 5 & 0x1FFF
    header = mp3.parse_frame_header(data) if container.format.name == "mp3" else None
    sample_rate = container.streams.audio[0].codec_context.sample_rate
    return header is not None and header.sample_rate == sample_rate and packet.size < header.size


def _decode_frames(container: InputContainer, is_mp3: bool) -> Iterator[av.AudioFrame]:
    stream = container.streams.audio[0]
    for packet in container.demux(stream):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            # Tags and padding between or after an MP3's frames fail to decode, but are not corruption.
            if not is_mp3 or mp3.has_frame_sync(bytes(packet)):
                raise


def _convert_to_blocks(frames: Iterator[av.AudioFrame], sample_rate: int) -> Iterator[NDArray[np.float32]]:
    def get_properties(frame: av.AudioFrame) -> tuple[int, str, int]:
        return frame.sample_rate, frame.format.name, frame.layout.nb_channels

    for (frame_sample_rate, sample_format, channel_count), equal_frames in itertools.groupby(
        frames, get_properties
    ):
        if frame_sample_rate != sample_rate:
            raise InputError(f"changes its sample rate from {sample_rate:,} to {frame_sample_rate:,} Hz")
        for batch in itertools.batched(equal_frames, _FRAMES_PER_BLOCK, strict=False):
            yield _mix_to_mono(batch, sample_format, channel_count)


def _require_sample_count(
    blocks: Iterator[NDArray[np.float32]], min_count: float
) -> Iterator[NDArray[np.float32]]:
    sample_count = 0
    for block in blocks:
        sample_count += len(block)
        yield block
    if sample_count < min_count:
        raise TruncatedError("has fewer samples than its header says, so it is truncated or corrupt")


def _mix_to_mono(
    frames: Sequence[av.AudioFrame], sample_format: str, channel_count: int
) -> NDArray[np.float32]:
    """Average the channels. Viewing the planes directly takes half the time of `AudioFrame.to_ndarray`."""
    dtype = np.dtype(_SAMPLE_TYPES[sample_format.removesuffix("p")])
    values_per_sample = 1 if sample_format.endswith("p") else channel_count  # planar, or interleaved
    planes_by_frame = [
        [np.frombuffer(plane, dtype, frame.samples * values_per_sample) for plane in frame.planes]
        for frame in frames
    ]
    values = np.array([np.concatenate(planes) for planes in zip(*planes_by_frame, strict=True)], np.float32)
    channels = values if values_per_sample == 1 else values.reshape(-1, channel_count).T
    mono = channels.mean(axis=0)
    if dtype.kind == "f":
        return mono
    return mono / 2 ** (8 * dtype.itemsize - 1) - (1 if dtype.kind == "u" else 0)
