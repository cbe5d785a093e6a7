"""NIfTI-1 and NIfTI-2, with headers parsed by nibabel.

ITK is unsuitable: it rejects NIfTI-2 and non-orthogonal axes, replaces a sheared sform by the qform, reads NaN as 0,
and ignores truncation and failed writes.
"""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.io.formats.streams import read_array
from nnunetv2_mamba.io.geometry import Grid, get_grid, is_same_grid
from nnunetv2_mamba.io.header import ImageHeader, is_invertible, validate_size
from nnunetv2_mamba.utils.errors import InputError

_RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])  # its own inverse
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIFTI_UNITS_METER and _MICRON; every other code is read as mm
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "sform_code", "srow_x", "srow_y", "srow_z", "qform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read_header(path: Path) -> ImageHeader:
    """Read the grid from the sform, else the qform, else the voxel sizes, as the standard orders them."""
    with _open(path) as (header, _):
        size = _get_size(header, path)
        affine, *others = [_convert_to_lps(transform, header, len(size)) for transform in _get_transforms(header)]
        qform = next((other for other in others if not is_same_grid(Grid(size, other), Grid(size, affine))), None)
        slope = header.get_slope_inter()[0] if header.get_data_dtype().kind in "iu" else None
        return ImageHeader(size, affine, qform, scale_factor=abs(slope or 1.0))


def read_voxels(path: Path) -> np.ndarray:
    """Read the (z, y, x) array, with the header's slope and intercept applied."""
    with _open(path) as (header, stream):
        stream.seek(max(header.get_data_offset(), header.single_vox_offset))
        voxels = read_array(stream, _get_size(header, path), header.get_data_dtype())
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        voxels = voxels.astype(np.result_type(voxels, np.float32), copy=False)
        voxels *= slope
        voxels += intercept
    return voxels


def write_image(image: sitk.Image, path: Path, extension: str, template: Path | None = None) -> None:
    """Write `image`, with the version and geometry fields of the NIfTI file `template` if there is one."""
    voxels = sitk.GetArrayViewFromImage(image)
    header = _copy_geometry(template, image.GetSize()) if template else _make_header(get_grid(image))
    header.set_data_dtype(voxels.dtype)
    header.set_slope_inter(1, 0)
    with path.open("wb") as file:
        # An empty name keeps the file name out of the gzip header.
        compressor = gzip.GzipFile("", "wb", 1, file, mtime=0) if extension == ".nii.gz" else nullcontext(file)
        with compressor as stream:
            header.write_to(stream)
            for plane in voxels:
                stream.write(plane.data)


@contextmanager
def _open(path: Path) -> Iterator[tuple[nibabel.Nifti1Header, io.BufferedIOBase]]:
    """Yield the header and the decompressed stream. Renamed files are common, so the extension is not trusted."""
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        block = stream.read(nibabel.Nifti2Header.sizeof_hdr)
        header_class = nibabel.Nifti2Header if nibabel.Nifti2Header.may_contain_header(block) else nibabel.Nifti1Header
        if not header_class.may_contain_header(block):
            raise ValueError("no NIfTI header")
        header = header_class(block[: header_class.sizeof_hdr], check=False)
        if header["sform_code"] <= 0 and not np.all(header["pixdim"][1 : min(header["dim"][0], 3) + 1]):
            raise InputError(f"{path}: the header has no sform and a voxel size of 0; set its geometry")
        header.check_fix()
        yield header, stream


def _get_size(header: nibabel.Nifti1Header, path: Path) -> tuple[int, ...]:
    size = header.get_data_shape()
    size = size[:3] if set(size[3:]) == {1} else size
    dtype = header.get_data_dtype()
    validate_size(size, path, len(dtype.names or [None]))
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise InputError(f"{path}: the voxel type is {dtype}; expected integers or real numbers")
    return size


def _get_transforms(header: nibabel.Nifti1Header) -> list[np.ndarray]:
    """The valid (4, 4) RAS transforms, in order of precedence."""
    voxel_sizes = np.append(header["pixdim"][1:4], 1)
    sform, _ = header.get_sform(coded=True)
    transforms = [] if sform is None else [sform]
    if header["qform_code"] > 0:
        try:
            transforms.append(header.get_qform())
        except ValueError:  # not a unit quaternion
            transforms.append(np.zeros((4, 4)))
    elif sform is not None and is_invertible(sform):  # ITK combines the sform's directions with pixdim
        transforms.append(sform * voxel_sizes / np.append(np.linalg.norm(sform[:3, :3], axis=0), 1))
    if not transforms:  # no orientation: ITK, and therefore nnU-Net, assumes LPS
        transforms = [_RAS_TO_LPS * voxel_sizes]
    if not (valid := [transform for transform in transforms if is_invertible(transform)]):
        raise ValueError("neither the sform nor the qform is invertible")
    return valid


def _convert_to_lps(transform: np.ndarray, header: nibabel.Nifti1Header, dimension: int) -> np.ndarray:
    affine = _RAS_TO_LPS @ transform
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    if dimension == 3:
        return affine
    if not np.allclose(affine[2, :2], 0, atol=1e-6):  # a non-axial plane has no 2D direction; keep its pixel size
        affine[:2, :2] = np.diag(np.linalg.norm(affine[:3, :2], axis=0))
    return affine[np.ix_([0, 1, 3], [0, 1, 3])]


def _make_header(grid: Grid) -> nibabel.Nifti1Header:
    header = nibabel.Nifti1Header() if max(grid.size) < 2**15 else nibabel.Nifti2Header()
    header.set_data_shape(grid.size)
    header.set_xyzt_units("mm")
    # A qform cannot store shear. ITK needs one all the same, so it gets the source's or the nearest rigid transform.
    qform = grid.conflicting_qform if grid.is_sheared and grid.conflicting_qform is not None else grid.affine
    indices = [*range(grid.dimension), 3]
    for set_transform, affine in [(header.set_sform, grid.affine), (header.set_qform, qform)]:
        embedded = np.eye(4)
        embedded[np.ix_(indices, indices)] = affine
        set_transform(_RAS_TO_LPS @ embedded, "scanner")
    return header


def _copy_geometry(template: Path, size: tuple[int, ...]) -> nibabel.Nifti1Header:
    """A new header without the template's text fields, which can name the patient."""
    with _open(template) as (source, _):
        header = type(source)()
        header.set_data_shape(size)
        for field in _GEOMETRY_FIELDS:
            header[field] = source[field]
    return header
