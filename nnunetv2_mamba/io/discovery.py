"""Image file names, and the cases and channels in a directory."""

import os
import re
import unicodedata
from pathlib import Path

from nnunetv2_mamba.utils.errors import InputError

VOLUME_EXTENSIONS = (".nii.gz", ".nii", ".nrrd", ".mha")
RASTER_EXTENSIONS = (".png", ".tif", ".tiff", ".bmp")  # formats without patient coordinates
IMAGE_EXTENSIONS = VOLUME_EXTENSIONS + RASTER_EXTENSIONS


def split_extension(path: Path) -> tuple[str, str]:
    """Split a file name at its image extension: `Liver_3.NII.GZ` gives ("Liver_3", ".nii.gz").

    Args:
        path: Any path. The file need not exist.

    Returns:
        The NFC-normalised stem, and the lower-case extension, which is empty if it is not in `IMAGE_EXTENSIONS`.
    """
    name = unicodedata.normalize("NFC", path.name)  # macOS stores an accent as a combining character
    extension = next((extension for extension in IMAGE_EXTENSIONS if name.lower().endswith(extension)), "")
    return name[: len(name) - len(extension)], extension


def split_channel_suffix(stem: str) -> tuple[str, int]:
    """Split a scan's name at nnU-Net's channel suffix: "liver_3_0001" gives ("liver_3", 1).

    Args:
        stem: A file name without its extension.

    Returns:
        The case, and the channel index, which is 0 if there is no suffix.
    """
    match = re.fullmatch(r"(.+)_([0-9]{4})", stem)
    return (match[1], int(match[2])) if match else (stem, 0)


def require_utf8(path: Path) -> None:
    """Reject a path that is not valid UTF-8, as old archives produce: SimpleITK aborts the process on one.

    Args:
        path: Any path.
    """
    if re.search("[\udc80-\udcff]", str(path)):
        raise InputError(f"{os.fsencode(path)!r}: the name is not valid UTF-8; rename it")


def find_images(directory: Path) -> dict[str, Path]:
    """List the image files in a directory, skipping hidden and unrelated files.

    Raster files count only if there is no volume file: beside volumes they are screenshots or plots.

    Args:
        directory: The directory. Subdirectories are not searched.

    Returns:
        The files by stem, sorted.

    Raises:
        InputError: If there is no image, or two have the same stem.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    paths = [path for path in sorted(directory.iterdir()) if not path.name.startswith(".") and not path.is_dir()]
    for extensions in (VOLUME_EXTENSIONS, RASTER_EXTENSIONS):
        images: dict[str, Path] = {}
        for path in paths:
            stem, extension = split_extension(path)
            if extension in extensions and images.setdefault(stem, path) != path:
                raise InputError(f"{images[stem]} and {path} are both case {stem!r}; remove one")
        if images:
            return dict(sorted(images.items()))
    raise InputError(f"{directory}: contains no image files ({', '.join(IMAGE_EXTENSIONS)})")


def find_scans(directory: Path) -> dict[str, dict[int, Path]]:
    """Group the image files in a directory by case: `liver_3_0001.nrrd` is channel 1 of `liver_3`.

    Args:
        directory: The directory. A file without a channel suffix is channel 0.

    Returns:
        The files by case and channel index.

    Raises:
        InputError: If there is no image, or two files are the same channel of one case.
    """
    scans: dict[str, dict[int, Path]] = {}
    for stem, path in find_images(directory).items():
        case, channel = split_channel_suffix(stem)
        if scans.setdefault(case, {}).setdefault(channel, path) != path:
            raise InputError(f"{scans[case][channel]} and {path} are both channel {channel} of {case!r}")
    return scans
