"""Write `release_0_1.zip`: files that release 0.1.0 stores, from generated audio.

The archive is committed and never rewritten by a later release. This script records how it was made, and
runs only with commit 850d9d7 first on the path:

    PYTHONPATH=CHECKOUT_OF_850d9d7/src python tests/compatibility/write_fixtures.py WORKING_DIRECTORY
"""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import av
import numpy as np
import soundfile
import soxr
import torch
from library_inputs import build_model, compute_contrastive_losses, wrap_in_autocast
from safetensors.torch import save_file
from sharpscape.audio.frontend import FrontEnd
from sharpscape.measure.journal import Journal
from sharpscape.measure.surfaces.scan import Scan
from sharpscape.study.store import Store

import sharpscape
from sharpscape.study.runner import run_study

SAMPLE_RATE = 8000
PITCHES = {"low": 400, "high": 1300}

FEATURES = "[features]\nrate = 8000\nwindow = 128\nhop = 128\nbands = 16\nduration = 0.3\n"
DATA = """[data]
path = "../tones"
pattern = "{label}_{domain}_{index}.wav"
unseen = ["far"]
parallel = false
"""
SMALL_GRID = "[sharpness]\nplanes = 2\n[grid]\nwidth = 0.03\nepochs = 2\nbatch_size = 8\n"
EVERY_MEASURE = """
[[grid]]
width = 0.05
epochs = 12
batch_size = 4
learning_rate = [0.01, "tuned"]
mixup = 0.4
[[sharpness]]
planes = 2
by = "domain"
over_epochs = true
[[sharpness]]
tolerance = 0.5
radius = 0.1
[[sharpness]]
planes = 2
examples = 16
on = "test"
[hessian]
examples = 16
[adaptive]
steps = 2
group_size = 8
[keskar]
steps = 2
[landscape]
points = 3
"""
AUGMENTED_GRID = """
[sharpness]
planes = 4
[grid]
width = 0.05
epochs = 8
batch_size = 4
mixstyle = 0.5
spec_augment = 0.1
mixup = 0.4
"""
NETWORKS = """
import torch
from torch import nn


class Autocast(nn.Sequential):
    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, inputs):
        return super().forward(inputs).float()


def plain(classes, frames, bands, container=nn.Sequential, running_statistics=True):
    norm = nn.BatchNorm1d(8, track_running_stats=running_statistics)
    return container(nn.Flatten(), nn.Linear(frames * bands, 8), norm, nn.ReLU(), nn.Linear(8, classes))


def autocast(classes, frames, bands):
    return plain(classes, frames, bands, container=Autocast)


def batch_statistics(classes, frames, bands):
    return plain(classes, frames, bands, running_statistics=False)
"""


def generate_clip(generator, pitch, seconds=0.3):
    """A melody of 50 ms notes around `pitch`, over noise."""
    sample_count = round(seconds * SAMPLE_RATE)
    notes = pitch * 2 ** generator.uniform(-0.7, 0.7, sample_count // 400 + 1)
    phase = 2 * np.pi * np.cumsum(notes.repeat(400)[:sample_count]) / SAMPLE_RATE
    return 0.2 * np.sin(phase) + 0.02 * generator.standard_normal(sample_count)


def write_clip(path, samples, sample_rate=SAMPLE_RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, sample_rate)


def write_low_bit_rate_mp3(path, samples):
    """libsndfile corrupts the start of each block that it reads from such a file."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libmp3lame", rate=24_000, layout="mono", bit_rate=8000)
        resampled = soxr.resample(samples, SAMPLE_RATE, 24_000).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(resampled[None], "fltp", "mono")
        frame.sample_rate = 24_000
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


@contextmanager
def interrupt_after(owner, method_name, should_interrupt):
    """Raise KeyboardInterrupt after the first call for which `should_interrupt(call_count, *arguments)`."""
    method = getattr(owner, method_name)
    call_count = 0

    def call_and_interrupt(self, *arguments):
        nonlocal call_count
        call_count += 1
        result = method(self, *arguments)
        if should_interrupt(call_count, *arguments):
            raise KeyboardInterrupt
        return result

    with mock.patch.object(owner, method_name, call_and_interrupt), suppress(KeyboardInterrupt):
        yield


def write_and_run_study(name, text):
    Path(name).mkdir(exist_ok=True)
    Path(name, "study.toml").write_text(text)
    run_study(Path(name, "study.toml"), Path(name, "out"))


def write_tone_studies(generator):
    for label, pitch in PITCHES.items():
        for domain in ("near", "far"):
            for index in range(12 if domain == "near" else 4):
                write_clip(Path(f"tones/{label}_{domain}_{index}.wav"), generate_clip(generator, pitch))
    write_and_run_study("finished", "keep_every = 12\n" + DATA + FEATURES + EVERY_MEASURE)

    with interrupt_after(Journal, "save", lambda call_count, *_: call_count == 2):
        write_and_run_study("interrupted", DATA + FEATURES + AUGMENTED_GRID + "learning_rate = 0.003\n")
    with interrupt_after(Store, "doing", lambda _, activity: activity.startswith("training, 6 of")):
        write_and_run_study(
            "interrupted", DATA + FEATURES + AUGMENTED_GRID + "learning_rate = [0.002, 0.003]\n"
        )
    write_and_run_study(
        "uninterrupted", DATA + FEATURES + AUGMENTED_GRID + "learning_rate = [0.002, 0.003]\n"
    )
    shutil.copy("uninterrupted/out/results.csv", "interrupted/expected_results.csv")
    shutil.rmtree("uninterrupted")

    Path("networks").mkdir()
    Path("networks/release_networks.py").write_text(NETWORKS)
    names = [f"release_networks:{name}" for name in ("plain", "autocast", "batch_statistics")]
    grid = SMALL_GRID.replace("width = 0.03", f"network = {names}")
    write_and_run_study("networks", DATA + FEATURES + grid + "[keskar]\nsteps = 2\n[landscape]\npoints = 3\n")


def write_leaky_study(generator):
    """Each clip has a louder, resampled copy under an unrelated name."""
    for label, pitch in PITCHES.items():
        for index in range(8):
            samples = generate_clip(generator, pitch)
            write_clip(Path(f"leaky/clips/{label}/{index}.wav"), samples)
            copy = 2 * soxr.resample(samples, SAMPLE_RATE, 11_025)
            write_clip(Path(f"leaky/clips/{label}/{100 + 7 * index}.flac"), copy, 11_025)
    write_and_run_study("leaky", '[data]\npath = "clips"\n' + FEATURES + SMALL_GRID)


def write_mp3_studies(generator):
    """Release 0.1.0 decodes the clips of `mp3` correctly, and one recording of `misdecoded_mp3` wrongly."""
    for label, pitch in PITCHES.items():
        for index in range(6):
            write_clip(Path(f"mp3/clips/{label}/{index}.mp3"), generate_clip(generator, pitch))
            split = "train" if index < 4 else "test"
            path = Path(f"misdecoded_mp3/clips/{split}/{label}/{index}.wav")
            write_clip(path, generate_clip(generator, pitch))
        recording = generate_clip(generator, pitch, seconds=12)
        write_low_bit_rate_mp3(Path(f"misdecoded_mp3/clips/train/{label}/long.mp3"), recording)
    write_and_run_study("mp3", '[data]\npath = "clips"\n' + FEATURES + SMALL_GRID)
    write_and_run_study(
        "misdecoded_mp3", '[data]\npath = "clips"\n' + FEATURES + "segments = true\n" + SMALL_GRID
    )


def write_library_files(generator):
    """What the Python calls store outside a study."""
    Path("library").mkdir()
    os.chdir("library")
    targets = torch.arange(300) % 2
    pitches = list(PITCHES.values())
    waveforms = np.stack([generate_clip(generator, pitches[target], 0.1) for target in targets])
    front_end = FrontEnd(rate=SAMPLE_RATE, window=256, hop=256, bands=8, duration=0.1)
    inputs = front_end(torch.from_numpy(waveforms).float()).flatten(1) / 10
    data = inputs, targets
    save_file({"inputs": inputs, "targets": targets}, "data.safetensors")

    recipe = sharpscape.Recipe("adamw", 0.01, schedule="1cycle", weight_decay=0.1, epochs=4)
    recipe.save("recipe.json")
    model = build_model()
    save_file(model.state_dict(), "initial.safetensors")

    def interrupt(history):
        if len(history) == 2:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        sharpscape.train(build_model(), data, data, recipe, out="run", after_epoch=interrupt)
    sharpscape.train(model, data, data, recipe)
    save_file(model.state_dict(), "trained.safetensors")

    with interrupt_after(Journal, "save", lambda call_count, *_: call_count == 5):
        sharpscape.sharpness(model, data, tolerance=0.3, out="unfinished_sharpness.json")
    sharpscape.sharpness(model, data, tolerance=0.3).save("sharpness.json")
    surface = sharpscape.landscape(model, data, points=5, out="surface.json")
    surface.save("surface.h5")
    with interrupt_after(Scan, "_compute", lambda call_count, *_: call_count == 4):
        sharpscape.landscape(model, data, points=5, out="unfinished_surface.json")

    # These hold wrong values.
    sharpscape.sharpness(
        model, data, planes=3, batch_loss=compute_contrastive_losses, out="contrastive_sharpness.json"
    )
    wrap_in_autocast(model)
    sharpscape.sharpness(model, data, planes=3, out="autocast_sharpness.json")
    sharpscape.landscape(model, data, points=5, out="autocast_surface.json")

    table = "model,sharpness,id\na,8,71\nb,13,72\nc,24,75\nd,4,66\ne,6,69\n"
    Path("table.csv").write_text(table)
    options = "--sharpness sharpness --id id --factors model --out table_report"
    subprocess.run([sys.executable, "-m", "sharpscape", "report", "table.csv", *options.split()], check=True)
    os.chdir("..")


def main():
    archive = Path(__file__).resolve().with_name("release_0_1")
    working_directory = Path(sys.argv[1]).resolve()
    working_directory.mkdir()
    os.chdir(working_directory)
    sys.dont_write_bytecode = True
    generator = np.random.default_rng(0)
    write_tone_studies(generator)
    write_leaky_study(generator)
    write_mp3_studies(generator)
    write_library_files(generator)
    shutil.make_archive(archive, "zip", working_directory)


if __name__ == "__main__":
    main()
