import pytest

from supervise.parse.decoding import blocks, decode

TEXT = "RuntimeError: no file données.pt\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(encoding):
    data = TEXT.encode(encoding)
    assert decode(data) == decode(b"".join(blocks([data]))) == TEXT


@pytest.mark.parametrize("hole", [b"\0", b"\0\0", b"\n\0\0\0\0\0", bytes(5000)])
def test_the_hole_of_a_truncated_log_is_no_wide_encoding(hole):
    assert b"".join(blocks([hole + TEXT.encode()])).decode().lstrip() == TEXT
