"""Write figures without replacing files that the command line did not write."""

import itertools
from pathlib import Path

from matplotlib.figure import Figure

_DPI, _SOFTWARE = 130, "fhjax command line"
_SOFTWARE_CHUNK = b"tEXtSoftware\0" + _SOFTWARE.encode()
_RESOLUTION_CHUNK = b"pHYs" + round(_DPI / 0.0254).to_bytes(4)  # pixels per metre


def save_figure(figure: Figure, file: Path, *, bbox_inches: str | None = None) -> Path:
    """Write to `file`, or to NAME.1.png, NAME.2.png, ... if fhjax did not write `file`.

    Returns:
        The path that was written.
    """
    numbered = (file.with_suffix(f".{index}.png") for index in itertools.count(1))
    file = next(filter(_is_replaceable, itertools.chain([file], numbered)))
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=_DPI, bbox_inches=bbox_inches, metadata={"Software": _SOFTWARE})
    return file


def is_generated_figure(file: Path) -> bool:
    """Return whether the PNG metadata of `file` says that the command line wrote it."""
    return _SOFTWARE_CHUNK in _read_header(file)


def _is_replaceable(file: Path) -> bool:
    if not file.exists() or is_generated_figure(file):
        return True
    # The figures that fhjax 0.1.0 wrote beside a result are identified only by their resolution.
    return _RESOLUTION_CHUNK in _read_header(file) and file.with_name("results.nc").exists()


def _read_header(file: Path) -> bytes:
    if not file.is_file():
        return b""
    with file.open("rb") as stream:
        return stream.read(512)
