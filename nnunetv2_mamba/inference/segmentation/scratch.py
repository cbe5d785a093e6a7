"""The temporary directory into which zip files are extracted."""

from dataclasses import dataclass, field
from pathlib import Path

from nnunetv2_mamba.io.archives import extract_zip


@dataclass
class ScratchDirectory:
    """Extracts archives, and maps the extracted paths back to them."""

    path: Path
    _archives: dict[Path, Path] = field(default_factory=dict)  # by destination

    def extract(self, archive: Path) -> Path:
        """Extract a zip file, and return the new directory, which is named after it."""
        destination = self.path / str(len(self._archives)) / archive.stem
        self._archives[destination] = archive
        return extract_zip(archive, destination)

    def restore_paths(self, text: str) -> str:
        """Rewrite the extracted paths in `text` as paths below their archives, such as `export.zip/DICOM`."""
        for destination, archive in reversed(self._archives.items()):
            text = text.replace(str(destination), str(archive))
        return text
