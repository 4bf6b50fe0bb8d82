import json
from dataclasses import fields

import numpy as np
import pytest
from torch import nn

from sharpscape import InputError, Recipe


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("optimizer", "lion"),
        ("learning_rate", 0),
        ("learning_rate", float("nan")),
        ("learning_rate", "0.1"),
        ("momentum", 1),
        ("weight_decay", -1),
        ("batch_size", 2.5),
        ("epochs", 100_001),
        ("seed", -1),
        ("period", 0),
        ("undecayed", "bias"),
        ("warmup_fraction", 500),
        ("max_grad_norm", 0),
        ("label_smoothing", 1),
        ("adam_beta2", 1),
        ("adam_epsilon", 0),
    ],
)
def test_recipe_rejects_invalid_setting(name, value):
    with pytest.raises(InputError, match=f"^{name} must be .*, got {value!r}$"):
        Recipe(**{name: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"warmup_fraction": 0.1}, "warmup_fraction has no effect with schedule='constant'"),
        ({"optimizer": "sgd", "adam_beta2": 0.9}, "adam_beta2 has no effect with optimizer='sgd'"),
        ({"optimizer": "sam", "adam_beta2": 0.9}, "adam_beta2 has no effect with base_optimizer='sgd'"),
        ({"optimizer": "gdtuo", "adam_epsilon": 0.1}, "adam_epsilon has no effect with optimizer='gdtuo'"),
        ({"optimizer": "custom"}, "needs custom_optimizer"),
    ],
)
def test_recipe_rejects_setting_without_effect(settings, message):
    with pytest.raises(InputError, match=message):
        Recipe(**settings)


def test_recipe_stores_and_describes_optional_settings(tmp_path):
    settings = {"warmup_fraction": 0.05, "max_grad_norm": 2, "label_smoothing": 0.1, "adam_beta2": 0.95}
    recipe = Recipe("muon", schedule="cosine", tuner_version=7, **settings)
    recipe.save(tmp_path / "recipe.json")
    assert json.loads((tmp_path / "recipe.json").read_text()) == recipe.to_dict()
    assert recipe.to_dict().keys() - Recipe().to_dict().keys() == {*settings, "tuner_version"}
    loaded = Recipe.load(tmp_path / "recipe.json")
    assert (loaded, loaded.tuner_version) == (recipe, 7)
    assert str(loaded) == (
        "50 epochs of muon in batches of 32, with a cosine learning rate that peaks at 0.001 after 5% of the "
        "steps, momentum 0.9 and weight decay 0; β2 0.95; gradients clipped to a norm of 2; "
        "label smoothing 0.1."
    )


def test_recipe_rejects_negative_rate_factor():
    with pytest.raises(InputError, match="rate_factors must be greater than or equal to 0, got -1"):
        Recipe(rate_factors={"bias": -1})


def test_recipe_accepts_numpy_scalars():
    recipe = Recipe(learning_rate=np.float32(0.5), batch_size=np.int64(8), seed=np.uint64(2**64 - 1))
    assert recipe == Recipe(learning_rate=0.5, batch_size=8, seed=2**64 - 1)


def test_recipe_settings_cover_every_field_but_provenance():
    assert [*Recipe().settings(), "reasons", "tuner_version"] == [field.name for field in fields(Recipe)]


def test_recipe_changed_keeps_reasons_only_for_another_seed():
    recipe = Recipe(reasons=["A reason."])
    assert recipe.changed(seed=1).reasons == ("A reason.",)
    assert recipe.changed(epochs=1).reasons == ()


def test_recipe_str_names_layer_settings():
    recipe = Recipe(
        epochs=1, schedule="1cycle", accumulate=4, rate_factors={"weight": 0.5}, undecayed=["bias"]
    )
    assert str(recipe) == (
        "1 epoch of adam in batches of 32, 4 to a step, with a 1cycle learning rate that peaks at 0.001, "
        "momentum 0.9 to 0.85 and weight decay 0; the learning rate is 0.0005 for weight; "
        "no weight decay for bias."
    )


def test_recipe_save_writes_keys_and_number_types_of_release_0_1(tmp_path):
    recipe = Recipe("sgd", 1, 0, period=2, rho=1, rate_factors={"a": 0}, undecayed=["b"], reasons=["Given."])
    recipe.save(tmp_path / "recipe.json")
    record = json.loads((tmp_path / "recipe.json").read_text())
    assert json.dumps(record) == (
        '{"format_version": 1, "optimizer": "sgd", "learning_rate": 1.0, "momentum": 0.0, "batch_size": 32, '
        '"epochs": 50, "seed": 0, "schedule": "constant", "weight_decay": 0.0, "lowest_momentum": 0.85, '
        '"period": 2, "accumulate": 1, "precision": "float32", "choose_by": "accuracy", "rho": 1, '
        '"base_optimizer": "sgd", "rate_factors": {"a": 0}, "undecayed": ["b"], "reasons": ["Given."]}'
    )
    assert recipe.to_dict() == record


def test_recipe_load_accepts_byte_order_mark_and_crlf(tmp_path):
    path = tmp_path / "recipe.json"
    recipe = Recipe("sgd", 0.3, schedule="step", rate_factors={"a": 0.5}, undecayed=["b"], reasons=["Given."])
    recipe.save(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Recipe.load(path) == recipe
    assert str(Recipe.load(path)) == str(recipe)


def test_recipe_load_accepts_file_without_format_version(tmp_path):
    (tmp_path / "recipe.json").write_text('{"optimizer": "sgd", "learning_rate": 0.1}')
    assert Recipe.load(tmp_path / "recipe.json") == Recipe("sgd", 0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"epochs": 5,}', "not valid JSON: .* line 1"),
        ("[5]", "must be a JSON object"),
        ('{"reasons": 5}', "must be a JSON object"),
        ('{"lr": 0.1}', "did you mean 'learning_rate'"),
        ('{"format_version": 1, "momentun": 0.5}', "recipe.json: .*did you mean 'momentum'"),
        ('{"self": 1}', "no setting 'self'"),
        ('{"format_version": 99}', "upgrade sharpscape"),
    ],
)
def test_recipe_load_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "recipe.json").write_text(text)
    with pytest.raises(InputError, match=message):
        Recipe.load(tmp_path / "recipe.json")


def test_recipe_accepts_layer_index_and_boolean_rate_factor():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    recipe = Recipe("sgd", 0.1, weight_decay=0.5, undecayed=[1], rate_factors={"0": True})
    optimizer, _ = recipe.build(model, 1)
    decays = {
        parameter: group["weight_decay"] for group in optimizer.param_groups for parameter in group["params"]
    }
    assert (decays[model[0].weight], decays[model[1].weight]) == (0.5, 0)
    assert recipe.to_dict()["undecayed"] == [1]
