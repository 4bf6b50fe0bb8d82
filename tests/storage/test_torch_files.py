import collections
import enum
import io
import pickle
import struct
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.serialization import config as serialization_config

from sharpscape import InputError
from sharpscape.storage.torch_files import read_torch_file

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn),
]
parametrize_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


class Mode(enum.Enum):
    TRAIN = 1


class TaggedTensor(torch.Tensor):
    pass


class PickledCall:
    """Pickled as a call of `function`, followed by `__setstate__` if `state` is given."""

    def __init__(self, function, *arguments, state=None):
        self.reduction = function, arguments, state

    def __reduce__(self):
        return self.reduction


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("torch_files") / "state.pth"


def serialize(value, is_zip, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=is_zip, **options)
    return buffer.getvalue()


def load_content(path, content):
    path.write_bytes(content)
    return read_torch_file(path)


def rewrite_records(content, transform, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(buffer, "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, transform(name.partition("/")[2], source.read(name)))
    return buffer.getvalue()


@st.composite
def draw_views(draw):
    """Draw a tensor of any dtype and shape, and views that share its storage."""
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    base = torch.randint(0, 9, shape, generator=generator).to(draw(st.sampled_from(DTYPES)))
    permuted = base.permute(draw(st.permutations(range(len(shape)))))
    sliced = base[
        tuple(draw(st.builds(slice, st.integers(0, 2), st.none(), st.integers(1, 2))) for _ in shape)
    ]
    return {"base": base, "permuted": permuted, "sliced": sliced, "expanded": sliced.expand(2, *sliced.shape)}


@parametrize_formats
@settings(max_examples=60)
@given(groups=st.lists(draw_views(), max_size=3), protocol=st.integers(2, 5))
def test_read_torch_file_reproduces_views_of_any_dtype(path, is_zip, groups, protocol):
    loaded = load_content(path, serialize(groups, is_zip, pickle_protocol=protocol))
    for views, expected_views in zip(loaded, groups, strict=True):
        for name, expected in expected_views.items():
            assert (views[name].dtype, views[name].shape) == (expected.dtype, expected.shape)
            assert views[name].tolist() == expected.tolist()
        assert len({view.untyped_storage().data_ptr() for view in views.values() if view.numel()}) <= 1


@parametrize_formats
def test_read_torch_file_raises_input_error_for_every_truncation(path, is_zip):
    content = serialize(nn.Linear(2, 2).state_dict(), is_zip)
    for length in range(0, len(content), 3):
        with pytest.raises(InputError, match=r"state\.pth is corrupt, truncated"):
            load_content(path, content[:length])


@parametrize_formats
@settings(max_examples=200)
@given(random=st.randoms(use_true_random=True))
def test_read_torch_file_returns_or_raises_input_error_for_corrupted_byte(path, is_zip, random):
    content = bytearray(serialize({"weight": torch.ones(2, 3), "epoch": np.int64(1)}, is_zip))
    content[random.randrange(len(content))] = random.randrange(256)
    try:
        load_content(path, content)
    except InputError as error:
        message = str(error)
    else:
        return
    assert "\n" not in message


@given(byte_index=st.integers(0, 255), bit_index=st.integers(0, 7))
def test_read_torch_file_rejects_flipped_bit_in_zip_storage(path, byte_index, bit_index):
    weight = torch.arange(64.0)
    content = bytearray(serialize({"weight": weight}, is_zip=True))
    content[content.index(weight.numpy().tobytes()) + byte_index] ^= 1 << bit_index
    with pytest.raises(InputError, match="is corrupt"):
        load_content(path, content)


def test_read_torch_file_reads_zip_without_checksums(path):
    with serialization_config.patch({"save.compute_crc32": False}):
        content = serialize({"weight": torch.ones(2)}, is_zip=True)
    assert load_content(path, content)["weight"].tolist() == [1, 1]


@parametrize_formats
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_read_torch_file_reads_special_tensors(path, is_zip):
    values = torch.tensor([[0.0, 2], [3, 0]])
    annotated = nn.Parameter(values.clone())
    annotated.note = "frozen"
    complex_values = torch.complex(values, values)
    expected = {
        "parameter": nn.Parameter(values),
        "annotated": annotated,
        "subclass": values.as_subclass(TaggedTensor),
        "coo": values.to_sparse(),
        "csr": values.to_sparse_csr(),
        "conjugate": complex_values.conj(),
        "negative": torch._neg_view(values),
    }

    others = {"array": np.ones(3), "by_mode": {Mode.TRAIN: 1}, "set": {Mode.TRAIN}, "device": values.device}
    loaded = load_content(path, serialize(expected | others, is_zip))
    for name, tensor in expected.items():
        assert loaded[name].to_dense().tolist() == tensor.to_dense().tolist(), name


@parametrize_formats
def test_read_torch_file_neither_calls_nor_imports(path, is_zip):
    marker = path.with_name("marker")
    content = serialize(
        [PickledCall(open, str(marker), "w"), PickledCall(exec, f"open({str(marker)!r}, 'w')")], is_zip
    )
    assert len(load_content(path, content)) == 2
    assert not marker.exists()
    content = serialize(PickledCall(collections.deque), False).replace(b"ccollections\n", b"ctabnanny\n")
    load_content(path, content)
    assert "tabnanny" not in sys.modules


def test_read_torch_file_reads_parameter_of_torch_0_3(path):
    parameter = PickledCall(nn.Parameter, state=(torch.arange(3.0), None, None, True, False))
    assert load_content(path, serialize(parameter, is_zip=False)).tolist() == [0, 1, 2]


def build_python_2_file(view_size):
    """Build what torch 0.3 on Python 2 saves for an OrderedDict with a GPU tensor in a storage view."""

    def encode_string(value):
        return pickle.SHORT_BINSTRING + bytes([len(value)]) + value

    storage = [
        *(pickle.MARK, encode_string(b"storage"), b"ctorch.cuda\nFloatStorage\n", encode_string(b"140")),
        *(encode_string(b"cuda:3"), b"L6L\n"),
        *(pickle.MARK, encode_string(b"141"), b"L2L\n", b"L%dL\n" % view_size, pickle.TUPLE),
        *(pickle.TUPLE, pickle.BINPERSID),
    ]
    tensor = [b"ctorch._utils\n_rebuild_tensor\n(", *storage, b"L1L\n(L3L\nt(L1L\nttR"]
    items = [
        b"((",
        encode_string(b"weight"),
        *tensor,
        b"l(",
        encode_string(b"raw"),
        encode_string(b"\xff"),
        b"ll",
    ]
    header = [pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})]
    mapping = [b"\x80\x02ccollections\nOrderedDict\n(", *items, b"tR."]
    keys = [b"\x80\x02(", encode_string(b"140"), b"l."]
    return b"".join([*header, *mapping, *keys, struct.pack("<q6f", 6, *range(6))])


def test_read_torch_file_reads_python_2_file_with_storage_view(path):
    loaded = load_content(path, build_python_2_file(view_size=4))
    expected = torch.load(path, "cpu", weights_only=False, encoding="latin1")
    assert loaded["weight"].tolist() == expected["weight"].tolist() == [3, 4, 5]


def test_read_torch_file_rejects_view_beyond_storage(path):
    with pytest.raises(InputError, match="corrupt"):
        load_content(path, build_python_2_file(view_size=5))


def test_read_torch_file_rejects_record_shorter_than_storage(path):
    content = rewrite_records(
        serialize(torch.ones(100), True), lambda name, data: data[:8] if name == "data/0" else data
    )
    with pytest.raises(InputError, match="corrupt"):
        load_content(path, content)


def test_read_torch_file_reads_compressed_big_endian_archive(path):
    records = {"byteorder": b"big", "data/0": struct.pack(">3f", 1, 2, 3)}
    content = rewrite_records(serialize(torch.zeros(3), True), records.get, zipfile.ZIP_DEFLATED)
    assert load_content(path, content).tolist() == [1, 2, 3]
