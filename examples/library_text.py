"""Which package of Python's standard library is a line of text from? `library_text.toml` is its study.

Lines of docstrings are the seen domain, and comments the unseen one. A source file is a group.
"""

import ast
import re
import sysconfig
import zlib
from pathlib import Path

import torch
from torch import nn

PACKAGES = ["asyncio", "email", "importlib", "logging", "unittest", "xml"]
VOCABULARY_SIZE = 2048  # words are hashed; 0 is padding
MIN_WORD_COUNT = 6
MAX_WORD_COUNT = 16


class BagOfWords(nn.Module):
    def __init__(self, dimension=32):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, dimension, padding_idx=0)
        self.head = nn.Sequential(nn.LayerNorm(dimension), nn.Linear(dimension, len(PACKAGES)))

    def forward(self, word_ids):
        return self.head(self.embedding(word_ids).sum(1))


def macro_f1(logits, labels):
    """The mean F1 score of the classes that occur."""
    predicted = logits.argmax(1)
    scores = [
        2
        * ((predicted == label) & (labels == label)).sum()
        / ((predicted == label).sum() + (labels == label).sum())
        for label in labels.unique()
    ]
    return torch.stack(scores).mean()


def iterate_lines(source):
    """Yield the domain and the text of each line of prose."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from (("docstring", line) for line in (ast.get_docstring(node) or "").splitlines())
    yield from (("comment", line) for line in re.findall(r"^\s*#(.*)", source, re.MULTILINE))


def load_lines():
    library = Path(sysconfig.get_path("stdlib"))
    examples = {}  # by their words, so that a repeated line counts once
    for label, package in enumerate(PACKAGES):
        for path in sorted((library / package).rglob("*.py")):
            for domain, line in iterate_lines(path.read_text(encoding="utf-8")):
                words = re.findall(r"[a-z]+", line.lower())[:MAX_WORD_COUNT]
                word_ids = [1 + zlib.crc32(word.encode()) % (VOCABULARY_SIZE - 1) for word in words]
                if len(words) >= MIN_WORD_COUNT:
                    padded_ids = (*word_ids, *[0] * (MAX_WORD_COUNT - len(words)))
                    examples.setdefault(padded_ids, (label, domain, path.relative_to(library).as_posix()))
    labels, domains, groups = zip(*examples.values(), strict=True)
    return {
        "model": BagOfWords,  # a class or a function takes the grid's options
        "train": (torch.tensor(list(examples)), torch.tensor(labels)),  # the study splits it by group
        "domains": domains,
        "groups": groups,
        "classes": PACKAGES,
        "metric": macro_f1,
        "higher_is_better": True,
    }
