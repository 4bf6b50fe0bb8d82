"""Sentences on a study's data, for its report.

A report is written from results.json alone, without loading the task. This module and `leakage` interpret
the keys that only the audio task stores, so that the report treats every task alike.
"""

from sharpscape.core.errors import format_truncated_list
from sharpscape.results.data_summary import DataSummary
from sharpscape.results.schema import StudyRecord
from sharpscape.storage.serialization import Record

DEFAULT_EXAMPLE_NOUN = "examples"

_MIN_DISCARDED_FRACTION = 0.1  # of the audio, from which cropping is worth a warning; empirical


def get_example_noun(study: StudyRecord | None) -> str:
    """Return the plural noun for a study's examples."""
    if study is None:
        return DEFAULT_EXAMPLE_NOUN
    return study.data.item_noun or ("clips" if study.features else DEFAULT_EXAMPLE_NOUN)


def list_data_warnings(study: StudyRecord) -> list[str]:
    """Return the findings on the data, other than leakage."""
    data = study.data
    noun = get_example_noun(study)
    sentences = []
    if (
        study.features
        and not study.features["segments"]
        and data.discarded_fraction >= _MIN_DISCARDED_FRACTION
    ):
        sentences.append(f"Cropping the clips discarded {data.discarded_fraction:.0%} of the audio.")
    if data.is_chosen_on_test:
        sentences.append(f"Each run's epoch was chosen on the test {noun}, so its accuracies are too high.")
    if data.untested_classes:
        classes = format_truncated_list(data.untested_classes)
        sentences.append(f"Accuracy leaves out classes that have no test {noun}: {classes}.")
    return sentences


def describe_data(study: StudyRecord) -> list[str]:
    """Return the sentences of the method section on the choice of epochs, the splits and the inputs."""
    data = study.data
    noun = get_example_noun(study)
    sentences = [_describe_epoch_selection(study)]
    if study.folds:
        sentences.append(
            f"Each configuration is cross-validated over {len(study.folds)} folds, whose test {noun} "
            "are pooled. The sizes of the training and validation splits are means over the folds."
        )
    if data.item_noun or study.features:
        sentences += _describe_splits(data, noun)
    sentences += data.notes
    if data.test_domain_sizes:
        sentences.append(
            f"{data.metric.name if data.metric else 'Accuracy'} is an unweighted mean over domains."
        )
    if study.features:
        sentences.append(_describe_audio_inputs(study.features, data.discarded_fraction))
    return sentences


def _describe_epoch_selection(study: StudyRecord) -> str:
    noun = get_example_noun(study)
    if study.is_checkpoint_study:
        return f"The models were trained elsewhere, and are assumed to have seen only the training {noun}."
    if study.data.is_chosen_on_test:
        return f"Each run keeps the epoch that did best on the test {noun}, as in the paper."
    selection = f"Each run keeps the epoch that did best on the validation {noun}"
    if study.data.leaks:
        return f"{selection}."
    return f"{selection}; test {noun} had no part in training or in that choice."


def _describe_splits(data: DataSummary, noun: str) -> list[str]:
    sentences = []
    if not data.has_groups:
        sentences.append(
            f"The {noun} name no groups, so any that have one source may be in different splits."
        )
    elif not data.leaks:
        sentences.append(f"No group of {noun} is in two splits.")
    if data.near_duplicates is not None or data.leaks:
        sentences.append(_describe_copy_search(data, noun))
    if data.unseen_exclusion_count:
        sentences.append(
            f"{data.unseen_exclusion_count:,} {noun} of unseen domains were left out because they share a "
            f"group with training {noun}."
        )
    if data.group_exclusion_count:
        sentences.append(
            f"{data.group_exclusion_count:,} {noun} were left out because they share a group with the given "
            f"test or validation {noun}, which were all kept."
        )
    if data.excluded_copies:
        sentences.append(
            f"{len(data.excluded_copies):,} {noun} were left out because they are copies of {noun} in other "
            "splits, as listed below."
        )
    return sentences


def _describe_copy_search(data: DataSummary, noun: str) -> str:
    if data.leaks is None:
        return (
            "The clips were not searched for copies; running the study again does that, and repeats no "
            "finished work."
        )
    if data.leaks:
        count = len(data.leaks)
        return f"{count:,} validation or test {noun} have a related one in another split, as listed below."
    if data.near_duplicates:
        return f"A search of the {noun} found no copy of one in another split."
    return f"No two {noun} in different splits are identical; near-duplicates were not sought."


def _describe_audio_inputs(features: Record, discarded_fraction: float) -> str:
    if features["kind"] == "waveform":
        inputs = "waveforms"
    else:
        inputs = (
            f"{features['bands']} log-mel bands, with a window of {features['window']} and a hop of "
            f"{features['hop']} samples,"
        )
    text = f"Inputs are {inputs} at {features['rate']:,} Hz"
    if features["segments"]:
        return (
            f"{text}, of segments of {features['duration']:g} s. A test clip's prediction is the mean of its "
            "segments' probabilities; losses are over segments."
        )
    return (
        f"{text}, of the first {features['duration']:g} s of each clip, which leaves out "
        f"{discarded_fraction:.0%} of the audio."
    )
