"""Writing compressed audio, and altered copies of a recording."""

import numpy as np
import soundfile
import soxr

_CHUNK_SIZE = 16_384  # samples that are passed to the encoder at once
_LAYOUTS = {1: "mono", 2: "stereo", 8: "7.1"}
_NARROW_BAND_SAMPLE_RATE = 16_000  # Hz; up to it the lower of two bit rates is used
_QP_TO_LAMBDA = 118  # FFmpeg's FF_QP2LAMBDA, the unit of global_quality


def encode_audio(path, samples, sample_rate, codec="libmp3lame", bit_rate=None, quality=None, **options):
    """`samples` are (samples,) or (channels, samples). `quality` selects VBR; `options` go to the muxer."""
    import av

    channels = np.atleast_2d(samples).astype(np.float32)
    layout = _LAYOUTS[len(channels)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", options=options) as container:
        stream = container.add_stream(codec, rate=sample_rate, layout=layout)
        if bit_rate is not None:
            stream.codec_context.bit_rate = bit_rate
        if quality is not None:
            global_quality = str(_QP_TO_LAMBDA * quality)
            stream.codec_context.options = {"flags": "+qscale", "global_quality": global_quality}
        for start in range(0, channels.shape[1], _CHUNK_SIZE):
            frame = av.AudioFrame.from_ndarray(
                channels[:, start : start + _CHUNK_SIZE].copy(), "fltp", layout
            )
            frame.sample_rate = sample_rate
            frame.pts = start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def make_writer(suffix, sample_rate=None, gain=1, **options):
    """Make a function that writes a copy with soundfile. `sample_rate` defaults to that of the source."""

    def write_copy(stem, samples, source_sample_rate):
        path = stem.with_suffix(suffix)
        target_sample_rate = sample_rate or source_sample_rate
        resampled = soxr.resample(gain * samples, source_sample_rate, target_sample_rate)
        with path.open("wb") as file:  # soundfile would sync a file that it opens itself
            soundfile.write(file, resampled.clip(-1, 1), target_sample_rate, **options)
        return path

    return write_copy


def make_encoder(suffix, codec, bit_rates, **options):
    """Make a function that writes a copy with PyAV. `bit_rates` are for narrow-band and wide-band audio."""
    narrow_band_bit_rate, wide_band_bit_rate = bit_rates

    def encode_copy(stem, samples, sample_rate):
        path = stem.with_suffix(suffix)
        bit_rate = wide_band_bit_rate if sample_rate > _NARROW_BAND_SAMPLE_RATE else narrow_band_bit_rate
        encode_audio(path, 0.7 * samples, sample_rate, codec, bit_rate, **options)
        return path

    return encode_copy


# Each takes a path without a suffix, the samples and their sample rate, and returns the copy's path.
COPY_WRITERS = {
    "MP3, VBR, half as loud": make_writer(".mp3", gain=0.5),
    "MP3, 16 or 64 kbit/s, delayed": make_encoder(".mp3", "libmp3lame", (16_000, 64_000), write_xing="0"),
    "AAC, 24 or 64 kbit/s, delayed": make_encoder(".aac", "aac", (24_000, 64_000)),
    "Ogg Vorbis": make_writer(".ogg"),
    "Opus at 16 kHz": make_writer(".ogg", 16_000, subtype="OPUS"),
    "resampled to 11,025 Hz": make_writer(".wav", 11_025),
    "twice as loud, clipped": make_writer(".flac", gain=2),
}
