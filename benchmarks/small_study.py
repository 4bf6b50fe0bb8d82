"""Small studies on generated scenes and images, which several benchmarks use."""

from sharpscape.tasks.audio.synthetic import write_scenes
from tests.reference.images import write_domain_directories

_STUDY_TEMPLATE = """
[data]
{data}
[features]
rate = 8000
window = 512
hop = {hop}
bands = {bands}
duration = {duration}
[grid]
{grid}
mixup = [0, 0.4]
epochs = {epochs}
learning_rate = 0.01
[sharpness]
{sharpness}
"""
_DEFAULTS = {
    "data": 'path = "scenes"',
    "hop": 256,
    "bands": 16,
    "duration": 1.0,
    "grid": "width = 0.06",
    "epochs": 30,
    "sharpness": "tolerance = 0.4",
}
_IMAGE_STUDY = """
task = "image"
[data]
path = "images"
pattern = "{domain}/{label}/{name}.png"
unseen = ["sketch"]
folds = 3
[images]
size = 16
[grid]
network = "resnet8"
width = 0.25
epochs = 4
batch_size = 8
learning_rate = 0.02
crop = 0.125
flip = 0.5
[sharpness]
planes = 2
examples = 16
[hessian]
top = 2
trace_tolerance = 0.3
[adaptive]
group_size = 16
[keskar]
steps = 30
"""


def write_study_file(directory, **overrides):
    """Write study.toml, and return its path. `overrides` replace fields of the template."""
    study_file = directory / "study.toml"
    study_file.write_text(_STUDY_TEMPLATE.format_map(_DEFAULTS | overrides), encoding="utf-8")
    return study_file


def write_small_study(directory, **overrides):
    """Write the recordings and the study file, and return the file's path."""
    write_scenes(directory / "scenes", location_count=4, take_count=4)
    return write_study_file(directory, **overrides)


def write_image_study(directory):
    """Write the images and a cross-validated study with every iterative measure, and return its path."""
    write_domain_directories(directory / "images")
    study_file = directory / "study.toml"
    study_file.write_text(_IMAGE_STUDY, encoding="utf-8")
    return study_file
