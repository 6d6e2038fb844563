"""The text of a UAI file, plain or compressed, and what its name says about it."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pyro_disco.runtime.files import FilePath, write_atomically
from pyro_disco.runtime.memory import check_fits

MAX_FILE_BYTES = 2**28  # after decompression
_BYTES_PER_READ = 2**20


class _Compression(NamedTuple):
    name: str
    magic: bytes
    open: Callable[..., Any]
    compress: Callable[[bytes], bytes]


_COMPRESSIONS = {
    ".gz": _Compression("gzip", b"\x1f\x8b", gzip.open, partial(gzip.compress, mtime=0)),
    ".bz2": _Compression("bzip2", b"BZh", bz2.open, bz2.compress),
    ".xz": _Compression("xz", b"\xfd7zXZ", lzma.open, lzma.compress),
}


def holds_logarithms(path: FilePath) -> bool:
    """Only the name tells toulbar2's .LG files from the others."""
    name = Path(Path(path).name.lower())
    if name.suffix in _COMPRESSIONS:
        name = Path(name.stem)
    return name.suffix == ".lg"


def read_text(path: FilePath) -> str:
    data = _read_bytes(path)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read()


def write_text(path: FilePath, pieces: Iterable[str]) -> None:
    buffer = io.BytesIO()
    buffer.writelines(piece.encode() for piece in pieces)
    data = buffer.getvalue()
    if compression := _COMPRESSIONS.get(Path(path).suffix.lower()):
        data = compression.compress(data)
    write_atomically(path, data)


def _read_bytes(path: FilePath) -> bytes:
    with Path(path).open("rb") as file:
        start = file.peek()
        for compression in _COMPRESSIONS.values():
            if start.startswith(compression.magic):
                return _decompress(path, file, compression)
        return _read_within_limit(path, file)


def _decompress(path: FilePath, file: Any, compression: _Compression) -> bytes:
    try:
        with compression.open(file) as stream:
            return _read_within_limit(path, stream)
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        problem = f"{path} is a damaged or cut-off {compression.name} file ({error})."
        raise ValueError(f"{problem} Fetch it again.") from None


def _read_within_limit(path: FilePath, stream: Any) -> bytes:
    """In pieces, because one read reserves all that it asks for."""
    buffer = io.BytesIO()
    while buffer.write(stream.read(_BYTES_PER_READ)):
        if buffer.tell() > MAX_FILE_BYTES:
            problem = f"{path} holds more than {MAX_FILE_BYTES:,} bytes of text."
            raise ValueError(f"{problem} Build so large a graph from arrays.")
        check_fits(2 * buffer.tell(), f"The text of {path}", "Use a larger machine.")
    return buffer.getvalue()
