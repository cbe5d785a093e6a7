"""Small scans on disk. They are written by nibabel and pydicom, independently of the package's writer."""

import json

import nibabel
import numpy as np
import pydicom

SHAPE = (12, 10, 6)  # (x, y, z), as in nibabel
AFFINE = np.array([[-1.5, 0, 0, 30], [0, -2.0, 0, 20], [0, 0, 4.0, -8], [0, 0, 0, 1]])


def make_scan(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).integers(-1000, 1000, shape).astype(np.int16)


def make_mask(*values, shape=SHAPE):
    """A block of each value, placed so that no flip maps the mask onto itself."""
    voxels = np.zeros(shape, np.uint8)
    for index, value in enumerate(values):
        voxels[1 + 2 * index : 3 + 2 * index, 1:4, 1 : 2 + index % 2] = value
    return voxels


def save_nifti(path, voxels, affine=AFFINE, description=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(voxels, affine, dtype=voxels.dtype)
    image.header["descrip"] = image.header["aux_file"] = description
    temporary = path.with_name("temporary.nii.gz" if path.name.lower().endswith(".gz") else "temporary.nii")
    nibabel.save(image, temporary)
    return temporary.rename(path)


def save_reoriented(path, voxels, affine=AFFINE):
    """The same anatomy, stored with its axes swapped and flipped."""
    reoriented = nibabel.Nifti1Image(voxels, affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    return save_nifti(path, np.asarray(reoriented.dataobj), reoriented.affine)


def load_voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def load_json(path):
    return json.loads(path.read_text())


def transform_affine(offset, scale=1):
    """AFFINE with its voxels scaled, and its origin moved by `offset` voxels."""
    return AFFINE @ nibabel.affines.from_matvec(np.eye(3) * scale, offset)


def make_command(source, image="{case}.nii.gz", mask="{case}_seg.nii.gz"):
    return ["convert", "patterns", source, "-d", 1, "--image", f"CT={image}", "--mask", mask]


def save_dicom(directory, voxels, names=None, positions=None, numbers=None, **tags):
    """One file per slice, at AFFINE's positions. By default the names are out of order and have no extension."""
    directory.mkdir(parents=True, exist_ok=True)
    names = names or [f"image_{number}" for number in np.random.default_rng(1).permutation(voxels.shape[2]) + 7]
    for index, name in enumerate(names):
        dataset = pydicom.Dataset()
        dataset.set_pixel_data(np.ascontiguousarray(voxels[:, :, index].T), "MONOCHROME2", 8 * voxels.itemsize)
        position = (-30, -20, 4 * index - 8) if positions is None else positions[index]
        defaults = {
            "SOPClassUID": pydicom.uid.CTImageStorage,
            "SeriesInstanceUID": "2.25.1",
            "Modality": "CT",
            "PatientName": "Private^Name",
            "PatientID": "Private",
            "InstanceNumber": None if numbers is None else numbers[index],
            "ImagePositionPatient": [round(float(value), 5) for value in position],
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": [2.0, 1.5],
        }
        dataset.update(defaults | {key: value(index) if callable(value) else value for key, value in tags.items()})
        dataset.save_as(directory / name, enforce_file_format=True)


def save_dataset(directory, cases, channels=("CT",), labels=("liver", "tumour"), affine=AFFINE, **keys):
    """A raw nnU-Net dataset. `cases` maps each name to its label array."""
    for seed, (case, voxels) in enumerate(cases.items()):
        save_nifti(directory / "labelsTr" / f"{case}.nii.gz", voxels, affine)
        for channel in range(len(channels)):
            image = make_scan(10 * seed + channel, voxels.shape)
            save_nifti(directory / "imagesTr" / f"{case}_{channel:04d}.nii.gz", image, affine, "Private Name")
    if not isinstance(labels, dict):
        labels = {name: value for value, name in enumerate(labels, 1)}
    dataset_json = {
        "channel_names": dict(enumerate(channels)),
        "labels": {"background": 0, **labels},
        "numTraining": len(cases),
        "file_ending": ".nii.gz",
    }
    (directory / "dataset.json").write_text(json.dumps(dataset_json | keys))
    return directory


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
