from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpscape import InputError
from sharpscape.tasks.datasets.manifests.patterns import match_pattern

FIELD_NAMES = ("label", "domain", "take")
WORDS = st.text("aZ9é音(+$[", min_size=1, max_size=4)
SEPARATORS = st.sampled_from(["_", "-", " ", ".", "/", "__", " - ", ")*"])


def join_fields(fields, separators):
    return fields[0] + separators[0] + fields[1] + separators[1] + fields[2]


@settings(max_examples=100)
@given(
    values=st.tuples(WORDS, WORDS, WORDS),
    separators=st.tuples(SEPARATORS, SEPARATORS),
    directory=st.sampled_from(["", "audio/", "a_b/c-d.e/"]),
    extension=st.sampled_from([".wav", ".WAV", ".mp3"]),
)
def test_match_pattern_inverts_format(values, separators, directory, extension):
    pattern = join_fields([f"{{{name}}}" for name in FIELD_NAMES], separators) + ".wav"
    path = directory + join_fields(values, separators) + extension
    assert match_pattern([path], pattern, [".wav"]) == [
        dict(zip(FIELD_NAMES, values, strict=True), path=path)
    ]


@given(values=st.tuples(WORDS, WORDS, WORDS), suffix=WORDS, starred_index=st.integers(0, 2))
def test_match_pattern_gives_extra_separator_to_starred_field(values, suffix, starred_index):
    values = [f"{value}_{suffix}" if index == starred_index else value for index, value in enumerate(values)]
    fields = [
        f"{{{name}*}}" if index == starred_index else f"{{{name}}}" for index, name in enumerate(FIELD_NAMES)
    ]
    (row,) = match_pattern(["_".join(values) + ".wav"], "_".join(fields) + ".wav", [".wav"])
    assert [row[name] for name in FIELD_NAMES] == values


@given(words=st.lists(WORDS, min_size=4, max_size=6))
def test_match_pattern_rejects_extra_separator_without_star(words):
    with pytest.raises(InputError, match="in several ways"):
        match_pattern(["_".join(words) + ".wav"], "{label}_{domain}_{take}.wav", [".wav"])


@settings(max_examples=100)
@given(
    tokens=st.lists(
        st.sampled_from(["{label}", "{take*}", "{path}", "**/", ".wav", *"{}*_/\\.(a"]), max_size=6
    )
)
def test_match_pattern_raises_only_input_error(tokens):
    with suppress(InputError):
        (row,) = match_pattern(["a/a_1.wav"], "".join(tokens), [".wav"])
        assert all(value and value in "a/a_1.wav" for value in row.values())
