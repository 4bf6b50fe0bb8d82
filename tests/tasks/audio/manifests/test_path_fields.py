import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharpscape.tasks.datasets.manifests.path_fields import find_class_fields
from sharpscape.tasks.datasets.manifests.patterns import match_pattern

LABELS = ("bus", "park", "tram")


def make_paths(template, labels=LABELS, others=("mic1", "phone")):
    return sorted({template.format(*fields) for fields in itertools.product(labels, others, range(10, 16))})


@pytest.mark.parametrize(
    ("template", "expected_patterns"),
    [
        ("{0}/{2}.wav", ["{label}/{name}.wav"]),
        ("{0}/{0}.000{2}.wav", ["{label}/{name}.wav"]),
        ("{0}/take {2}.WAV", ["{label}/{name}.wav"]),
        ("audio/{0}/{0}_{2}.flac", ["{label}/{name}.flac"]),
        ("fold{2}/{0}/a.wav", ["{fold}/{label}/{name}.wav"]),
        ("{0}_{2}.wav", ["{label}_{part2}.wav", "{domain}_{label}.wav"]),
        ("{0}{2}.wav", ["{label}{part2}.wav", "{domain}{label}.wav"]),
        ("{1}/{0}/{2}.wav", ["{label}/{domain}/{name}.wav", "{domain}/{label}/{name}.wav"]),
        ("{1}/{0}{2}.wav", ["{label}/{domain}{part3}.wav", "{domain}/{label}{part3}.wav"]),
        ("{0}/{0}{1}/{2}.wav", ["{label}/{group}/{name}.wav", "{label}/{name}.wav"]),
        ("REC{2}.wav", []),
    ],
)
def test_find_class_fields_gives_pattern_for_each_candidate(template, expected_patterns):
    assert [field.pattern for field in find_class_fields(make_paths(template))] == expected_patterns


def test_find_class_fields_lists_numeric_class_in_speaker_directories():
    fields = find_class_fields(make_paths("{1}/{0}_{2}.wav", labels="012"))
    assert ["0", "1", "2"] in [field.classes for field in fields]


def test_find_class_fields_stars_class_that_contains_separator():
    fields = find_class_fields(make_paths("{1}/{0}_{2}.wav", labels=("dog_bark", "rain")))
    assert (fields[1].pattern, fields[1].is_top_directory) == ("{domain}/{label*}_{part3}.wav", False)


def test_find_class_fields_lists_outer_and_inner_directory_given_uneven_depth():
    fields = find_class_fields([*make_paths("{1}/{0}/{2}.wav"), "phone/99.wav"])
    assert [field.pattern for field in fields] == ["{label}/**/{name}.wav", "{label}/{name}.wav"]
    assert not any(field.is_top_directory for field in fields)


@given(
    order=st.permutations(["{0}", "{1}", "{2}"]),
    separators=st.lists(st.sampled_from(["/", "_", "-", " ", ""]), min_size=2, max_size=2),
    labels=st.sampled_from([LABELS, ("dog_bark", "rain"), ("0", "1"), ("a b-c", "d.e")]),
    others=st.sampled_from([("mic1", "phone"), ("zoom_h4_xy", "iphone"), ("train", "test"), ("a", "a/b")]),
)
def test_find_class_fields_patterns_read_stated_classes(order, separators, labels, others):
    paths = make_paths(
        order[0] + separators[0] + order[1] + separators[1] + order[2] + ".wav", labels, others
    )
    for field in find_class_fields(paths):
        assert (
            sorted({row["label"] for row in match_pattern(paths, field.pattern, [".wav"])}) == field.classes
        )
