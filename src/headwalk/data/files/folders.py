"""Lists the images in a folder. Each is decoded only when its batch is made."""

import os
from collections.abc import Iterator
from pathlib import Path

from headwalk.data.image_modes import has_image_suffix
from headwalk.errors import FileError, warn

# What Windows and macOS leave beside images, apart from names that begin with a dot.
_LITTER = ("thumbs.db", "desktop.ini", "__macosx")


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        # A link back to a folder that is being listed.
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise FileError(f"Cannot read {folder}: {error.strerror}.") from error
    for path in (folder / name for name in names if name[0] != "." and name.lower() not in _LITTER):
        yield from _files(path, (*above, real)) if path.is_dir() else [path]


def image_files(folder: Path) -> list[Path]:
    """Those in its subfolders too, in the order of their paths."""
    files = list(_files(folder, ()))
    images = [path for path in files if has_image_suffix(path)]
    others = [str(path.relative_to(folder)) for path in files if not has_image_suffix(path)]
    shown = ", ".join([*others[:3], "..."] if len(others) > 3 else others)
    if not images:
        advice = f" It has {shown}; to read texts, name their file." if others else ""
        raise FileError(f"The folder {folder} holds no images.{advice}")
    if others:
        warn(f"Files in {folder} that are not named as images were left out ({len(others)}): {shown}")
    return images
