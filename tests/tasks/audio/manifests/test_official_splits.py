from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from sharpscape.tasks.audio.manifests.official_splits import read_lists

NAMES = st.text("aZ9_-é音", min_size=1, max_size=4)


def read_test_list(directory, text):
    (directory / "list.txt").write_text(text, encoding="utf-8", newline="")
    return read_lists(directory, {"test": "list.txt"}, SimpleNamespace(name="Speech Commands"))


@given(
    keys=st.lists(st.tuples(NAMES, NAMES), min_size=1, max_size=4),
    template=st.sampled_from(["{}/{}.wav", "./{}/{}.WAV", " {}\\{}.flac\t", "audio/{}/{}.wav"]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    prefix=st.sampled_from(["", "\ufeff", "\n"]),
)
def test_read_lists_returns_class_and_stem_of_each_line(
    tmp_path_factory, keys, template, line_ending, prefix
):
    text = prefix + line_ending.join(template.format(*key) for key in keys)
    assert read_test_list(tmp_path_factory.getbasetemp(), text) == dict.fromkeys(keys, "test")
