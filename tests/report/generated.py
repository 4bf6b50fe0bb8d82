"""Generated studies: records with chosen values, for which no model was trained."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from sharpscape.results.data_summary import DataSummary
from sharpscape.results.schema import MeasureValue, RunRecord, StudyRecord
from sharpscape.storage.csv_writing import write_csv
from sharpscape.training.diagnosis import Diagnosis, Epoch

CLASSES = ("bus", "park", "tram", "wind")
SEEN_DOMAINS = ("a", "b")
UNSEEN_DOMAINS = ("c", "d")
BATCH_COLUMN = "sharpness_0.1_batch"
STORED_MEASURES = (BATCH_COLUMN, "confidence", "margin", "parameter_norm", "distance_from_init", "atc")
MEASURES = ("sharpness", "train_loss", "train_accuracy", "valid_accuracy", *STORED_MEASURES)
SHARPNESS_SETTINGS = {"on": "train", "radius": 0.1, "variant": "standard", "planes": 3, "tolerance": None}
DOMAIN_SIZE = 200
GROUP_SIZE = 5  # test examples of a group in each domain
DATA = DataSummary(
    classes=CLASSES,
    unseen_domains=UNSEEN_DOMAINS,
    has_groups=True,
    split_sizes={"train": 900, "valid": 100, "test": 4 * DOMAIN_SIZE},
    train_domain_sizes={"a": 700, "b": 200},
    test_domain_sizes=dict.fromkeys(SEEN_DOMAINS + UNSEEN_DOMAINS, DOMAIN_SIZE),
    leaks=(),
)


def get_settings(index):
    """Return the settings of a configuration. Any multiple of 12 configurations is fully crossed."""
    return {
        "optimizer": ("sgd", "adam")[index % 2],
        "batch_size": 16 * 2 ** (index // 2 % 3),
        "learning_rate": (1 + index // 6) / 1000,
    }


def build_run(factors, values, domain_accuracies):
    """`values` has a number for each of `MEASURES`."""
    sharpness = values["sharpness"]
    peak_loss = values["train_loss"] + sharpness / 100 * (1 + values["train_loss"])
    chance_loss = math.log(len(CLASSES))
    epoch = Epoch(
        values["train_loss"], 0.8, values["train_accuracy"], values["valid_accuracy"], 0.01, 0.9, 2.5, None
    )
    labels = {BATCH_COLUMN: "sharpness at radius 0.1 (batch statistics)"}
    return RunRecord(
        run_id="-".join(map(str, factors.values())),
        factors=factors,
        status="trained",
        best_epoch=2,
        history=(replace(epoch, train_loss=1.3, valid_loss=1.4), epoch),
        accuracy={"domain": domain_accuracies},
        train_loss=values["train_loss"],
        train_accuracy=values["train_accuracy"],
        id_accuracy=average_domains(domain_accuracies, SEEN_DOMAINS),
        ood_accuracy=average_domains(domain_accuracies, UNSEEN_DOMAINS),
        primary_result={
            "value": sharpness,
            "stderr": 0.05 * sharpness,
            "interval": [0.9 * sharpness, 1.1 * sharpness],
            "planes": [{"value": ratio * sharpness} for ratio in (0.7, 1, 1.3)],
            "status": "fixed",
            "center_loss": values["train_loss"],
            "peak_loss": peak_loss,
            "chance_loss": chance_loss,
            "saturated": bool(peak_loss >= chance_loss),
        },
        measures={
            column: MeasureValue(values[column], None, labels.get(column)) for column in STORED_MEASURES
        },
    )


def average_domains(values, domains):
    return sum(values[domain] for domain in domains) / len(domains)


def build_study(runs, **fields):
    defaults = {
        "title": "Generated runs",
        "task": "generated",
        "data": DATA,
        "primary_settings": SHARPNESS_SETTINGS,
    }
    return StudyRecord(runs=tuple(runs), **defaults | fields)


def generate_study(configuration_count=24, seed_count=2, prediction_directory=None):
    """Generate a study in which all measures follow accuracy to some degree, validation accuracy most.

    With `prediction_directory`, each run's file of predictions is written there.
    """
    generator = np.random.default_rng(0)
    group_difficulties = generator.normal(0, 1.5, DOMAIN_SIZE // GROUP_SIZE)
    runs = []
    for index in range(configuration_count):
        configuration_quality = generator.normal()
        configuration_noise = generator.normal(size=len(MEASURES))
        for seed in range(seed_count):
            quality = configuration_quality + 0.2 * generator.normal()
            noise = dict(
                zip(MEASURES, configuration_noise + 0.2 * generator.normal(size=len(MEASURES)), strict=True)
            )
            values = {column: math.exp(0.2 * quality + 0.4 * noise[column]) for column in STORED_MEASURES}
            values["sharpness"] = 25 * math.exp(0.8 * quality + 0.5 * noise["sharpness"])
            values["train_loss"] = 0.1 * math.exp(-0.4 * quality + 0.5 * noise["train_loss"])
            values["train_accuracy"] = 1 - 0.03 * math.exp(-0.3 * quality + 0.5 * noise["train_accuracy"])
            values["valid_accuracy"] = 0.7 + 0.07 * quality + 0.01 * noise["valid_accuracy"]
            predictions = _generate_predictions(generator, quality, group_difficulties)
            accuracies = (
                predictions["label"].eq(predictions["predicted"]).groupby(predictions["domain"]).mean()
            )
            run = replace(
                build_run(get_settings(index) | {"seed": seed}, values, accuracies.to_dict()),
                log_loss=(-np.log(accuracies)).to_dict(),
                diagnosis=Diagnosis("plateau", 2, 0.5, "A generated curve.", "None."),
            )
            if prediction_directory is not None:
                run = replace(run, predictions_path=f"runs/{run.run_id}/predictions.csv")
                write_csv(predictions, prediction_directory / run.predictions_path)
            runs.append(run)
    return build_study(runs)


def _generate_predictions(generator, quality, group_difficulties):
    domains = np.repeat(SEEN_DOMAINS + UNSEEN_DOMAINS, DOMAIN_SIZE)
    groups = np.arange(len(domains)) % DOMAIN_SIZE // GROUP_SIZE
    logits = 1.5 + 0.6 * quality - 0.6 * np.isin(domains, UNSEEN_DOMAINS) - group_difficulties[groups]
    is_wrong = generator.logistic(size=len(domains)) > logits
    labels = groups % len(CLASSES)
    predicted = (labels + is_wrong * generator.choice([1, 1, 2, 3], len(domains))) % len(CLASSES)
    classes = np.array(CLASSES)
    return pd.DataFrame(
        {
            "path": [f"{index}.wav" for index in range(len(domains))],
            "label": classes[labels],
            "domain": domains,
            "group": groups,
            "predicted": classes[predicted],
        }
    )
