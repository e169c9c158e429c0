"""Read and write NetCDF files. Writes are atomic and checksummed, and plain xarray opens them."""

import errno
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from fhjax.sweeps import integrity

if TYPE_CHECKING:
    import xarray as xr

FILE_NAME, PARTIAL_NAME = "results.nc", "results.partial"
STARTED_NAME, FINISHED_NAME = "started.nc", re.compile(r"finished-[0-9a-f]+\.nc")  # checkpoints
FORMAT_VERSION = 1


class UnreadableError(ValueError):
    """A file is damaged, or has a format that this version of fhjax cannot read."""


def list_files(directory: Path, name_pattern: re.Pattern[str]) -> list[Path]:
    """Return the files of `directory`, if it exists, whose whole name matches `name_pattern`."""
    return sorted(file for file in directory.glob("*") if name_pattern.fullmatch(file.name))


def read_dataset(file: Path) -> "xr.Dataset":
    """Verify `file` and read it into memory, or raise `UnreadableError`."""
    import xarray as xr

    try:
        if not (has_trailer := integrity.verify_trailer(file)):
            integrity.verify_chunks(file)
        with xr.open_dataset(file, engine="h5netcdf") as dataset:
            if (version := dataset.attrs.get("format_version")) == FORMAT_VERSION:
                if not has_trailer:
                    integrity.verify_labels(dataset)
                return dataset.load()
    except (PermissionError, FileNotFoundError, NotADirectoryError):
        raise
    except (OSError, ValueError, LookupError, RuntimeError, TypeError) as error:
        raise UnreadableError(f"{file} is damaged or is not a NetCDF file ({error})") from error
    if version is None:
        raise UnreadableError(f"{file} is not a result of fhjax")
    raise UnreadableError(f"{file} has format {version}, which needs a newer fhjax")


def save(dataset: "xr.Dataset", file: Path, temporary_file: Path) -> None:
    """Save a dataset atomically and durably, followed by its checksum.

    Args:
        dataset: The data to save.
        file: The destination, which is replaced if it exists.
        temporary_file: A path on the same file system, which is written, synced and then renamed.

    Raises:
        OSError: If the write fails.
    """
    numeric = [name for name, x in dataset.variables.items() if x.dtype.kind in "biuf" and x.size]
    # HDF5 can crash on a write that fails, so it writes to memory and Python to the disk.
    content = dataset.to_netcdf(
        engine="h5netcdf", encoding={n: {"fletcher32": True} for n in numeric}
    )
    try:
        with content, temporary_file.open("wb") as stream:
            stream.write(content)
            stream.write(integrity.compute_trailer([content]))
            stream.flush()
            os.fsync(stream.fileno())
        temporary_file.replace(file)
        sync_directory(file.parent)
    except OSError as error:
        temporary_file.unlink(missing_ok=True)
        hint = "Previously saved files are intact, and a sweep can resume from them"
        raise OSError(error.errno, f"cannot save {file}: {error.strerror}. {hint}") from error


def create_directory(directory: Path) -> None:
    """Create `directory` and its parents, and sync each new directory entry to the disk."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Make the entries of `directory` survive a power failure, where the system supports that."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # Windows cannot open a directory, and some mounts cannot sync one
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP):
            raise
