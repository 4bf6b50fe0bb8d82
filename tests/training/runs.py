"""Helpers for the tests that compare two trainings."""

from dataclasses import replace

import torch
from helpers import build_small_cnn


def build_seeded_cnn():
    torch.manual_seed(0)
    return build_small_cnn()


def get_history_without_timings(run):
    return [replace(epoch, seconds=0) for epoch in run.history]
