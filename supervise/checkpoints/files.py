"""Whether one file is whole, from its headers alone."""

import os
import re
import zipfile
import zlib
from typing import Any, BinaryIO

import msgspec

from supervise.parse import pickles
from supervise.parse.decoding import decode

MAX_HEADER_BYTES = 256 << 20
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".chkpt", ".torch", ".pth.tar", ".pt.tar")
# These are also used for what torch did not write.
SHARED_SUFFIXES = (".bin", ".pkl")

_ZIP_ENTRY, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ELEMENT_BYTES = {
    f"{kind}Storage": size
    for size, kinds in {
        1: "Untyped Byte Char Bool",
        2: "Half BFloat16 Short",
        4: "Float Int",
        8: "Double Long ComplexFloat",
        16: "ComplexDouble",
    }.items()
    for kind in kinds.split()
}


class Torn(Exception):
    """The file was not written to its end. The message continues its name: "is cut short"."""


class Foreign(Exception):
    """The file is of a kind, or a size, that cannot be checked."""


def read_torch_pickle(path: str) -> bytes:
    """The pickle of a `torch.save` file that is whole."""
    with open(path, "rb") as file:
        head = file.read(len(_ZIP_ENTRY))
        if not head.strip(b"\0"):
            raise Torn("begins with zeros" if head else "is empty")
        if head[0] == 0x80 and _OLD_MAGIC in head + file.read(28):
            return _read_old_format(file)
        if not _ZIP_ENTRY.startswith(head):
            raise Foreign("is a bare pickle, which cannot be checked" if head[0] == 0x80 else "is not torch's zip")
        try:
            return _read_archive(file)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError):
            raise Torn("is cut short or damaged") from None
        except (NotImplementedError, RuntimeError, pickles.TooLarge):
            raise Foreign("is a zip that cannot be checked") from None


def _read_archive(file: BinaryIO) -> bytes:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - 22, 0))
    # zipfile would also accept the end of a zip that happens to lie inside a tensor.
    if not file.read().startswith(_ZIP_END):
        raise Torn("is cut short")
    archive = zipfile.ZipFile(file)
    members = archive.infolist()
    if not members:
        raise Torn("holds nothing")
    last = max(members, key=lambda member: member.header_offset)
    if min(member.header_offset for member in members) != 0 or last.header_offset + last.compress_size > size:
        raise Torn("is cut short")
    archive.open(last).close()
    names = {member.filename.partition("/")[2]: member for member in members}
    if "data.pkl" not in names:
        # torch closes the zip even when it is interrupted before the first record.
        if names.keys() <= {"version", "byteorder", ".data/serialization_id", ".data/version"}:
            raise Torn("holds no data")
        raise Foreign("is a zip that torch.save did not write")
    if names["data.pkl"].file_size > MAX_HEADER_BYTES:
        raise Foreign("has a pickle of over 256 MiB, too large to check")
    data = archive.read(names["data.pkl"])
    _check_storages(data, {name.removeprefix("data/") for name in names if name.startswith("data/")})
    return data


def _check_storages(data: bytes, present: set[str]) -> None:
    """A signal during torch.save leaves a valid zip that lacks its last storages."""
    # Keys count up from 0, so a pickle in which the next key never occurs needs no scan.
    following = str(len(present)).encode()
    spellings = (b"X" + len(following).to_bytes(4, "little"), b"\x8c" + bytes([len(following)]))
    counted = present and present == {str(key) for key in range(len(present))}
    if counted and not any(prefix + following in data for prefix in spellings):
        return
    wanted = pickles.outline(data).storages.keys()
    if wanted - present:
        raise Torn(f"holds {len(wanted & present)} of its {len(wanted)} storages")


def _read_old_format(file: BinaryIO) -> bytes:
    """From before torch 1.6, or on request: five pickles, the fourth being the state, then each storage's bytes."""
    file.seek(0)
    try:
        read = [(pickles.outline(file), file.tell()) for _ in range(5)]
    except ValueError:
        raise Torn("is cut short") from None
    except pickles.TooLarge:
        raise Foreign("has a pickle that is too large to check") from None
    (_, start), (state, end), (_, wanted) = read[2:]
    for kind, length in state.storages.values():
        element, count = _ELEMENT_BYTES.get(str(kind).rpartition(" ")[2]), pickles.whole_number(length)
        if element is None or count is None:
            raise Foreign("holds a kind of storage that cannot be checked")
        wanted += 8 + element * count
    if (size := file.seek(0, os.SEEK_END)) < wanted:
        raise Torn(f"has {size} of its {wanted} bytes")
    file.seek(start)
    return file.read(end - start)


def read_leading_pickle(path: str, most: int = 4 << 20) -> bytes:
    """torch writes `data.pkl` first and uncompressed, so a torn file may still tell what it was to hold."""
    with open(path, "rb") as file:
        header = file.read(30)
        file.seek(30 + int.from_bytes(header[26:28], "little") + int.from_bytes(header[28:30], "little"))
        return file.read(most)


def read_safetensors_header(path: str) -> dict[str, Any]:
    """The header of a safetensors file that is whole."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        if size < 8 + length or length > MAX_HEADER_BYTES:
            raise Torn("is cut short" if size else "is empty")
        try:
            header = msgspec.json.decode(file.read(length), type=dict[str, dict[str, Any] | None])
            ends = [int(entry["data_offsets"][1]) for key, entry in header.items() if entry and key != "__metadata__"]
        except (msgspec.DecodeError, ValueError, LookupError, TypeError, RecursionError):
            raise Torn("has a damaged header") from None
    if size != (wanted := 8 + length + max(ends, default=0)):
        raise Torn(f"has {size} of its {wanted} bytes")
    return header


def read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_HEADER_BYTES:
            raise Foreign("is over 256 MiB, too large to check")
        return file.read()


def read_json_object(path: str) -> dict[str, Any]:
    import json  # msgspec refuses NaN, which Trainer writes for a loss that diverged

    try:
        value = json.loads(data := read_bytes(path))
    except (ValueError, RecursionError):
        raise Torn("is cut short" if data else "is empty") from None
    return value if isinstance(value, dict) else {}


def read_pointer(path: str) -> str | None:
    """The text of a file such as `latest`; None if there is none."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        text = decode(file.read(4096))
    return re.sub(r"^[\s\0\x1a]+|[\s\0\x1a]+$", "", text)
