"""Resolves the two arguments of the `compare` command to results of `sharpness`."""

from pathlib import Path
from typing import Any

from sharpscape.cli.targets import DataOptions, ModelAndData, load_model_and_data
from sharpscape.core.errors import InputError
from sharpscape.core.progress import console
from sharpscape.measures.sharpness.api import sharpness
from sharpscape.measures.sharpness.result import Sharpness
from sharpscape.results.run_directory import RunDirectory, StudyDirectory
from sharpscape.storage.checkpoints import load_weights, match_checkpoint
from sharpscape.study.loading import resolve_weights_path


def load_or_measure_targets(
    names: tuple[str, str], model: str | None, split: str, device: str, options: dict[str, Any]
) -> list[Sharpness]:
    """Return a result for each of `names`. Both are validated before either is measured.

    `model` is the --model that both checkpoints share, and `options` are keywords of `sharpness`.
    """
    is_stored = [Path(name).suffix.lower() == ".json" for name in names]
    if any(is_stored):
        if not all(is_stored) or model or options or split != "train":
            raise InputError("stored results are compared as they are; give two, and no option for measuring")
        return [Sharpness.load(name) for name in names]

    def measure_target(name: str, target: ModelAndData) -> Sharpness:
        examples = target.get_examples(split)
        result = sharpness(target.model, examples, device=device, **target.loss_keywords, **options)
        console.print(f"{name}: {result.in_short()}")
        return result

    if model is None:
        for name in names:
            if Path(name).exists() and not _is_run_or_study(Path(name)):
                raise InputError(
                    f"{name} is not a run directory; for checkpoints, add --model module:function"
                )
        targets = [load_model_and_data(name, None, DataOptions()) for name in names]
        return [measure_target(name, target) for name, target in zip(names, targets, strict=True)]

    if ":" not in model and not Path(model).is_dir():
        raise InputError(
            f"--model takes module:function, or a run directory for its network and data, got {model!r}"
        )
    shared_target = load_model_and_data(model, None, DataOptions())
    weights_paths = [resolve_weights_path(Path(name)) for name in names]
    match_checkpoint(shared_target.model, weights_paths[1])  # raises before the first is measured
    results = []
    for name, weights_path in zip(names, weights_paths, strict=True):
        load_weights(shared_target.model, weights_path)
        results.append(measure_target(name, shared_target))
    return results


def _is_run_or_study(path: Path) -> bool:
    run = RunDirectory(path)
    return run.is_finished() or run.history_path.is_file() or StudyDirectory(path).is_finished()
