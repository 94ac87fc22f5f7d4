import contextlib
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from supervise.checkpoints import files, names
from supervise.parse import pickles
from tests.checkpoints import saves

seeded = settings(derandomize=True, deadline=None, database=None)
plain = st.one_of(st.integers(), st.text(max_size=5), st.none(), st.booleans())
nested = st.recursive(plain, lambda inner: st.dictionaries(st.text(max_size=5), inner, max_size=4), max_leaves=10)


@seeded
@given(st.dictionaries(st.text(max_size=5), nested, max_size=5), st.sampled_from([2, 3, 4, 5]))
def test_the_outline_of_plain_values_is_the_values(value, protocol):
    assert pickles.outline(pickle.dumps(value, protocol)).top == value


@seeded
@given(st.lists(st.tuples(st.integers(0, 10**4), st.integers(0, 255)), min_size=1, max_size=4))
def test_damage_anywhere_is_a_verdict_and_never_a_crash(tmp_path_factory, edits):
    whole = saves.torch_bytes({"step": 1, "model": saves.tensors(), "list": [(1, 2), {3}]})
    for data, read in ((whole, files.read_torch_pickle), (pickle.dumps({"a": [(1, 2), {3}, os.stat]}), None)):
        damaged = bytearray(data)
        for place, byte in edits:
            damaged[place % len(data)] = byte
        with contextlib.suppress(files.Torn, files.Foreign, ValueError):
            path = saves.put(tmp_path_factory.getbasetemp() / "damaged.pt", damaged)
            assert isinstance(pickles.outline(read(str(path)) if read else bytes(damaged)).top, dict)


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    saves.torch_file(tmp_path / "step-1.pt", trap=Trap())
    assert saves.chosen(tmp_path) == "step-1.pt"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("write", "read"),
    [(saves.torch_file, files.read_torch_pickle), (saves.safetensors_file, files.read_safetensors_header)],
)
def test_a_file_cut_at_any_length_is_torn(tmp_path, write, read):
    path = write(tmp_path / "file")
    assert read(str(path))
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        with pytest.raises(files.Torn):
            read(str(path))


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("storages", [0, 4, 39])
def test_a_valid_zip_without_all_its_storages_is_torn(tmp_path, storages, protocol):
    path = saves.put(tmp_path / "a.pt", saves.torch_bytes(saves.tensors(40), storages, protocol))
    with pytest.raises(files.Torn, match=f"holds {storages} of its 40 storages"):
        files.read_torch_pickle(str(path))


def test_a_string_that_looks_like_the_next_storage_does_not_tear_a_file(tmp_path):
    assert files.read_torch_pickle(str(saves.torch_file(tmp_path / "a.pt", note="3")))


def test_a_file_that_ends_with_a_zip_inside_a_tensor_is_torn(tmp_path):
    whole = saves.torch_bytes(saves.tensors())
    with pytest.raises(files.Torn):
        files.read_torch_pickle(str(saves.put(tmp_path / "a.pt", whole[:200] + whole)))


@pytest.mark.parametrize("data", [b"12", b"12\r\n", b"\xef\xbb\xbf 12\n\n", "12\r\n".encode("utf-16")])
def test_a_pointer_reads_the_same_however_it_was_saved(tmp_path, data):
    assert files.read_pointer(str(saves.put(tmp_path / "latest", data))) == "12"


@pytest.mark.parametrize(
    ("path", "numbers"),
    [
        ("step-20.pt", (20, None, None)),
        ("epoch=3-step=400-v1.ckpt", (400, 3, None)),
        ("gpt2_iter_5k.pth.tar", (5000, None, None)),
        ("ckpt_0300_rank7.pt", (None, None, 300)),
        ("run_3/checkpoint12/state.pt", (None, None, 12)),
        ("run_3/state.pt", (None, None, None)),
        ("resnet50.pth", (None, None, None)),
        ("loss=0.25.ckpt", (None, None, None)),
    ],
)
def test_numbers_in_names(path, numbers):
    assert names.numbers_of(path) == numbers
