"""Zip archives: exported models, and a PACS's exports."""

import shutil
import zipfile
from pathlib import Path

from nnunetv2_mamba.io.formats.errors import translate_read_errors
from nnunetv2_mamba.utils.errors import InputError

MAX_MEMBER_COUNT = 1_000_000
_ENCRYPTED_FLAG = 0x1


def is_zip_file(path: Path) -> bool:
    """Test whether `path` is a file with the extension .zip, in any letter case."""
    return path.suffix.lower() == ".zip" and path.is_file()


def extract_zip(path: Path, destination: Path) -> Path:
    """Extract an archive, and verify its checksums.

    Args:
        path: The zip file.
        destination: A new directory.

    Returns:
        `destination`.

    Raises:
        InputError: If the archive is damaged or encrypted, has over `MAX_MEMBER_COUNT` members, or does not fit.
    """
    destination.mkdir(parents=True)
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if len(members) > MAX_MEMBER_COUNT:
            raise InputError(f"{path}: has {len(members):,} members; the limit is {MAX_MEMBER_COUNT:,}")
        if any(member.flag_bits & _ENCRYPTED_FLAG for member in members):
            raise InputError(f"{path}: is encrypted; extract it first")
        byte_count, free_count = sum(member.file_size for member in members), shutil.disk_usage(destination).free
        if byte_count > free_count:
            raise InputError(
                f"{path}: extracts to {byte_count / 1e9:,.1f} GB, but the temporary directory has "
                f"{free_count / 1e9:,.1f} GB free; set TMPDIR to a larger one"
            )
        for index, member in enumerate(members, 1):
            try:
                archive.extract(member, destination)  # removes ".." and drive names from the member's path
            except Exception as error:  # zipfile's message contains that path, which can name a patient
                cause = getattr(error, "strerror", None) or type(error).__name__
                raise InputError(f"{path}: member {index} of {len(members)} cannot be extracted ({cause})") from None
    return destination
