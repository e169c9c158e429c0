"""Detect damage to a saved NetCDF file.

HDF5 has no checksum on its chunk indexes, strings or scalars, and can hang on a damaged heap. So a
file ends with the SHA-256 of all preceding bytes, which is verified before HDF5 parses any of them.
NetCDF readers ignore that trailer, and a file that they rewrite has none.
"""

import hashlib
import json
import os
from collections.abc import Buffer, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xarray as xr

_MARKER = b"\nfhjax sha256 "
_TRAILER_SIZE = len(_MARKER) + 64
_SUPERBLOCK_SIZE = 48  # up to and including the end-of-file address, in every HDF5 version
_BLOCK_SIZE = 2**20


def compute_trailer(blocks: Iterable[Buffer]) -> bytes:
    """Return the marker and SHA-256 checksum that follow the concatenated `blocks` in a file."""
    checksum = hashlib.sha256()
    for block in blocks:
        checksum.update(block)
    return _MARKER + checksum.hexdigest().encode()


def verify_trailer(file: Path) -> bool:
    """Return whether `file` has a checksum trailer, and raise ValueError if it does not match."""
    with file.open("rb") as stream:
        superblock = stream.read(_SUPERBLOCK_SIZE)
        size = stream.seek(max(stream.seek(0, os.SEEK_END) - _TRAILER_SIZE, 0))
        trailer = stream.read()
        # The superblock's end-of-file address locates a trailer whose marker was overwritten.
        if not (trailer.startswith(_MARKER) or size.to_bytes(8, "little") in superblock):
            return False
        stream.seek(0)
        blocks = (stream.read(min(_BLOCK_SIZE, size - i)) for i in range(0, size, _BLOCK_SIZE))
        if compute_trailer(blocks) != trailer:
            raise ValueError("its SHA-256 checksum does not match its content")
    return True


def verify_chunks(file: Path) -> None:
    """Raise if a chunk would be read as the fill value or without its Fletcher-32 checksum."""
    import h5py

    with h5py.File(file) as root:
        for name, array in root.items():
            if isinstance(array, h5py.Dataset) and array.fletcher32 and array.size:
                offsets = [tuple(axis.start for axis in chunk) for chunk in array.iter_chunks()]
                if any(array.id.read_direct_chunk(offset)[0] for offset in offsets):
                    raise ValueError(f"a chunk of {name} has a nonzero filter mask")


def verify_labels(dataset: "xr.Dataset") -> None:
    """Compare each grid axis with its copy in the attribute `settings`.

    A difference in exactly one character is damage. A larger one is a selection or a relabelling.
    """
    settings = json.loads(dataset.attrs.get("settings", "{}"))
    for name, coordinate in dataset.coords.items():
        expected = json.dumps(settings.get(f"grid.{name}"))
        actual = json.dumps(coordinate.values.tolist(), default=str)
        if len(actual) == len(expected) and sum(map(str.__ne__, actual, expected)) == 1:
            raise ValueError(
                f"its coordinate {name} is {actual}, but its settings have {expected}; "
                "if that edit is intended, read the file with xarray.load_dataset"
            )
