"""Studies and commands on images."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import run_command, run_study_file
from typer.testing import CliRunner

import sharpscape
from sharpscape import InputError
from sharpscape.cli.main import app
from sharpscape.study.config import read_study
from sharpscape.tasks.data import DataRequest
from tests.reference.images import generate_image, write_domain_directories, write_image

PATTERN = "{domain}/{label}/{name}.png"
STUDY = f"""
task = "image"
[data]
path = "images"
pattern = "{PATTERN}"
unseen = ["sketch"]
[images]
size = 16
[sharpness]
planes = 2
examples = 16
[grid]
network = "resnet8"
width = 0.25
epochs = 4
batch_size = 8
learning_rate = 0.02
crop = 0.125
flip = 0.5
"""


@pytest.fixture(autouse=True)
def _write_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_domain_directories(Path("images"))
    Path("study.toml").write_text(STUDY)


def load_splits(text=STUDY):
    Path("study.toml").write_text(text)
    return read_study(Path("study.toml")).task.load_data(DataRequest(cache_directory=Path("cache")))


def test_study_predictions_match_loaded_model_and_predict():
    (run,) = run_study_file(Path("study.toml")).record.runs
    assert min(run.id_accuracy, run.ood_accuracy) > 0.8
    table = pd.read_csv(Path("out", run.predictions_path))
    paths = [Path("images", path) for path in table["path"]]
    model = sharpscape.load_model("out")
    logits = model(model.front_end(paths)).detach()
    assert table.filter(regex="^p_").to_numpy() == pytest.approx(logits.softmax(1).numpy(), abs=1e-5)
    labels = torch.tensor([model.classes.index(label) for label in table["label"]])
    is_unseen = torch.tensor((table["domain"] == "sketch").tolist())
    assert run.log_loss["sketch"] == pytest.approx(
        F.cross_entropy(logits[is_unseen], labels[is_unseen]).item(), abs=1e-5
    )

    Path("broken.png").write_text("no image")
    broken, *predictions = sharpscape.predict("out", ["broken.png", *paths]).recordings
    assert (broken.predicted, broken.remark[:15]) == (None, "is not an image")
    assert [prediction.predicted for prediction in predictions] == list(table["predicted"])


def test_run_id_follows_pixels_and_size_but_not_location():
    def get_run_id(text):
        return (
            run_study_file(Path("study.toml"), text.replace("epochs = 4", "epochs = 1")).record.runs[0].run_id
        )

    first_id = get_run_id(STUDY)
    shutil.copytree("images", "moved")
    assert get_run_id(STUDY.replace('"images"', '"moved"')) == first_id
    assert get_run_id(STUDY.replace("size = 16", "size = 8")) != first_id
    write_image(Path("images", next(iter(load_splits().splits["train"].item_digests))), generate_image(999))
    assert get_run_id(STUDY) != first_id


@pytest.mark.parametrize("near_duplicates", [True, False])
def test_copies_of_training_images_are_not_tested_as_unseen(near_duplicates):
    shutil.copy("images/art/blue/0.png", "images/sketch/blue/1000.png")
    write_image(Path("images/sketch/blue/1001.jpg"), generate_image(1, "blue", size=50), quality=90)
    text = STUDY.replace("[images]", f"near_duplicates = {json.dumps(near_duplicates)}\n[images]")
    text = text.replace("unseen =", "test = { name = [2, 12, 22] }\nunseen =")
    excluded_paths = {copy.path for copy in load_splits(text).summary.excluded_copies}
    assert excluded_paths == {"sketch/blue/1000.png", *["sketch/blue/1001.jpg"] * near_duplicates}


def test_images_with_one_name_in_two_domains_need_decision():
    shutil.rmtree("images")
    for seed in range(40):
        path = Path("images", ["art", "sketch"][seed // 20], ["blue", "red"][seed % 2], f"{seed % 20}.png")
        write_image(path, generate_image(seed))
    with pytest.raises(InputError, match="set parallel = true"):
        load_splits()
    assert (
        load_splits(STUDY.replace("[images]", "parallel = false\n[images]")).summary.test_domain_sizes[
            "sketch"
        ]
        == 20
    )


def test_study_names_unreadable_image():
    Path("images/art/blue/0.png").write_bytes(b"")
    with pytest.raises(InputError, match="1 images in .* art/blue/0.png is not an image"):
        load_splits()


def test_init_writes_image_study_that_runs():
    with pytest.raises(InputError, match="which field is the class"):
        run_command("init", "images", "--out", "new.toml")
    run_command("init", "images", "--out", "new.toml", "--pattern", PATTERN)
    task = read_study(Path("new.toml")).task
    assert (task.name, task.images.size, len(task.data.unseen)) == ("image", 24, 1)
    assert all(run["training_seconds"] > 0 for run in run_command("study", "new.toml", "--dry-run")["runs"])


def test_data_info_counts_images_and_lists_problems():
    shutil.copy("images/art/blue/0.png", "images/art/red/1000.png")
    Path("images/photo/red/1001.heic").write_bytes(b"photo")
    result = CliRunner().invoke(app, ["data", "info", "images", "--pattern", PATTERN, "--json"])
    inventory = json.loads(result.stdout)
    assert result.exit_code == 1
    assert inventory["amounts"]["domain"]["sketch"] == {
        "images": 30,
        "megapixels": pytest.approx(30 * 24**2 / 1e6),
    }
    unreadable, copy = inventory["problems"]
    assert unreadable.startswith("photo/red/1001.heic is not an image")
    assert "has the same pixels as" in copy


def test_data_info_reads_data_section_of_study_file():
    Path("images").rename("moved")
    inventory = run_command("data", "info", "study.toml", "--data", "moved")
    assert (inventory["unseen"], inventory["amounts"]["domain"]["sketch"]["images"]) == (["sketch"], 30)
    Path("study.toml").write_text(STUDY.replace("unseen =", "unsen ="))
    with pytest.raises(InputError, match="unknown key 'data.unsen'; did you mean 'unseen'"):
        run_command("data", "info", "study.toml", "--data", "moved")


def test_table_gives_same_splits_as_pattern():
    paths = sorted(path.relative_to("images").as_posix() for path in Path("images").rglob("*.png"))
    rows = [f"{path};{path.split('/')[1]};{path.split('/')[0]}" for path in paths]
    Path("images/list.csv").write_text("\n".join(["File;Class;Domain", *rows]))
    from_table = load_splits(STUDY.replace(f'pattern = "{PATTERN}"', 'table = "list.csv"'))
    from_pattern = load_splits()
    for name, split in from_pattern.splits.items():
        assert from_table.splits[name].digest == split.digest


def test_timm_network_normalizes_pixels_as_published():
    timm = pytest.importorskip("timm")
    task = read_study(Path("study.toml")).task
    model = task.build_model(task.get_network("timm/test_resnet", Path()), {}, 3, seed=0)
    plain_model = timm.create_model("test_resnet", num_classes=3).eval()
    plain_model.load_state_dict(model.state_dict())
    mean, std = (torch.tensor(plain_model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(model(images), plain_model((images - mean) / std))


def test_train_output_is_run_with_its_own_training_images():
    trained = run_command(
        "train", "resnet8", "--study", "study.toml", "--width", 0.25, "--epochs", 2, "--out", "run"
    )
    data = load_splits()
    model = sharpscape.load_model("run")
    inputs, labels = data.splits["train"].examples.read_rows(data.splits["train"].examples.storage_indices)
    result = run_command("sharpness", "run", "--planes", 1)
    assert result["examples"] == len(inputs)
    assert result["center_loss"] == pytest.approx(F.cross_entropy(model(inputs), labels).item(), rel=1e-4)
    predictions = run_command("predict", "run", "images/sketch")["recordings"]
    is_correct = [
        prediction["predicted"] == Path(prediction["path"]).parent.name for prediction in predictions
    ]
    assert trained["ood_accuracy"] == pytest.approx(sum(is_correct) / 30)

    bare_arguments = "resnet8", "--checkpoint", "run/model.safetensors", "--data", "images", "--width", 0.25
    assert run_command("sharpness", *bare_arguments, "--pattern", PATTERN, "--planes", 1)["examples"] == 90
