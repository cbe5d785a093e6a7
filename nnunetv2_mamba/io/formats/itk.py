"""NRRD and MetaImage, through ITK. Compressed voxels are decoded here, because ITK ignores their checksums."""

import gzip
import io
import re
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.io.discovery import split_extension
from nnunetv2_mamba.io.formats.streams import read_array
from nnunetv2_mamba.io.geometry import get_grid, make_affine, make_image_like
from nnunetv2_mamba.io.header import ImageHeader, validate_size
from nnunetv2_mamba.utils.errors import InputError

# Naming the ImageIO admits upper-case extensions, which SimpleITK's own lookup does not always.
_IMAGE_IO = {".nrrd": "NrrdImageIO", ".mha": "MetaImageIO"}
_MM_PER_UNIT = {
    **dict.fromkeys(["", "?", "mm", "millimeter", "millimetre", "pixel"], 1.0),
    **dict.fromkeys(["m", "meter", "metre"], 1000.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["um", "\u00b5m", "\u03bcm", "micron", "micrometer", "micrometre"], 1e-3),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-6),
}


def read_header(path: Path) -> ImageHeader:
    """Read the grid, converted to mm: ITK ignores the length units of both formats."""
    reader = _open_reader(path)
    with path.open("rb") as file:
        fields = _read_fields(file)
    units = fields.get("spaceunits") or fields.get("units") or fields.get("distanceunits", "")
    scales = {_MM_PER_UNIT.get(unit.strip('"').lower().removesuffix("s")) for unit in units.split()} or {1.0}
    if len(scales) > 1 or (scale := scales.pop()) is None:
        raise InputError(f"{path}: the length units are {units}; expected one of m, cm, mm, um or nm for all axes")
    affine = make_affine(reader.GetSpacing(), reader.GetOrigin(), reader.GetDirection())
    affine[:-1] *= scale
    return ImageHeader(reader.GetSize(), affine)


def read_voxels(path: Path) -> np.ndarray:
    """Read the (z, y, x) array."""
    reader = _open_reader(path)
    with path.open("rb") as file:
        fields = _read_fields(file)
        is_gzip = fields.get("encoding", "").lower() in ("gz", "gzip")
        if not is_gzip and not _is_true(fields.get("compresseddata", "")):
            return sitk.GetArrayFromImage(reader.Execute())
        has_offset = any(fields.get(name, "0") != "0" for name in ("byteskip", "lineskip", "headersize"))
        if has_offset or "datafile" in fields or fields.get("elementdatafile", "local").lower() != "local":
            raise InputError(f"{path}: its compressed voxels do not follow the header; save it as a single file")
        is_big_endian = fields.get("endian", "").lower() == "big" or _is_true(
            fields.get("binarydatabyteordermsb") or fields.get("elementbyteordermsb", "")
        )
        dtype = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype
        byte_count = int(np.prod(reader.GetSize())) * dtype.itemsize
        stream = gzip.GzipFile(fileobj=file) if is_gzip else _decompress_zlib(file.read(), byte_count)
        voxels = read_array(stream, reader.GetSize(), dtype.newbyteorder(">" if is_big_endian else "<"))
        if stream.tell() != byte_count:
            raise ValueError(f"found more than the {byte_count:,} bytes of voxel data that the header declares")
        return voxels


def write_image(image: sitk.Image, path: Path, extension: str, fields: Mapping[str, str] | None = None) -> None:
    """Write `image` with `fields` as its only metadata, and read it back: ITK's writers ignore some failed writes."""
    voxels = sitk.GetArrayViewFromImage(image)
    with tempfile.TemporaryDirectory(prefix=".incomplete-", dir=path.parent) as directory:
        written = Path(directory, f"image{extension}")  # ITK derives the file layout from the extension
        copy = make_image_like(voxels, ImageHeader(image.GetSize(), get_grid(image).affine))
        for key, value in (fields or {}).items():
            copy.SetMetaData(key, value)
        sitk.WriteImage(copy, str(written), useCompression=True, compressionLevel=1)
        del copy
        read_voxels(written)
        written.replace(path)


def _open_reader(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_IMAGE_IO[split_extension(path)[1]])
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    validate_size(reader.GetSize(), path, reader.GetNumberOfComponents())
    return reader


def _read_fields(file: io.BufferedReader) -> dict[str, str]:
    """The text header, by lower-case field name without spaces. Leaves `file` at the first byte of voxel data."""
    fields = {}
    is_nrrd = file.peek(4).startswith(b"NRRD")
    for line in file:
        text = line.decode(errors="replace").strip()
        if match := re.fullmatch(r"([\w ]+): (.*)" if is_nrrd else r"(\w+)\s*[=:](.*)", text):
            fields[match[1].replace(" ", "").lower()] = match[2].strip()
        if (is_nrrd and not text) or (not is_nrrd and "elementdatafile" in fields):
            break
    return fields


def _is_true(value: str) -> bool:
    return value.startswith(("T", "t", "1"))  # as MetaIO parses a boolean


def _decompress_zlib(data: bytes, byte_count: int) -> io.BytesIO:
    decompressor = zlib.decompressobj(zlib.MAX_WBITS + 32)  # MetaIO accepts a zlib or a gzip header
    decompressed = decompressor.decompress(data, byte_count + 1)
    if not decompressor.eof:
        raise EOFError("the compressed stream does not end with the voxel data")
    return io.BytesIO(decompressed)
