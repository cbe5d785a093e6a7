"""The file layout of each published dataset. It imports no library, because `convert --help` imports it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

MAX_LABEL_COUNT = 254  # labels are written as uint8

# How a mask whose header differs from its image's is aligned.
#   exact: by patient position; only flips, axis order and cropping may differ.
#   position: by patient position, resampled if necessary.
#   index: by voxel index, whatever the header says.
#   auto: as `exact` if the header describes the image's voxels in another order or the sizes differ, else as `index`.
Alignment = Literal["exact", "position", "index", "auto"]
Labels = Mapping[str, int | Sequence[int]]
# The label of each mask value; any other non-zero value is an error. An integer is the label of all non-zero values.
Values = Mapping[int, int] | int
TrueSpacing = tuple[int, float, float]  # slice count, pixel size in mm, slice spacing in mm


@dataclass(frozen=True)
class Mask:
    """The pattern of a case's mask, and the labels of its values."""

    pattern: str
    values: Values


@dataclass(frozen=True)
class Layout:
    """The files and labels of a dataset. `datasets.patterns` defines the pattern syntax."""

    title: str
    channels: Mapping[str, str]  # name: pattern; the first channel defines the case's grid
    labels: Labels
    mask: Mask
    overlay: Mask | None = None  # any number of additional masks per case, which overwrite the first
    alignment: Alignment = "exact"
    prefix: str = ""  # of every case name
    regions_class_order: Sequence[int] | None = None
    published_cases: int | None = None
    allow_unlabelled: bool = False
    true_spacings: Mapping[str, TrueSpacing] = field(default_factory=dict)  # for cases with LiTS's placeholder header
    has_default_labels: bool = False  # then the indices of palette PNG masks replace `labels`
    note: str = ""  # printed after the conversion


LITS_NUMBER_OF_IRCADB = {patient: 27 + patient for patient in range(1, 21)}
_IRCADB_SCANS = [
    (129, 0.57, 1.6), (172, 0.78, 1.6), (200, 0.62, 1.25), (91, 0.74, 2.0), (139, 0.78, 1.6),
    (135, 0.78, 1.6), (151, 0.78, 1.6), (124, 0.56, 1.6), (111, 0.87, 2.0), (122, 0.74, 1.6),
    (132, 0.72, 1.6), (260, 0.68, 1.0), (122, 0.67, 1.6), (113, 0.72, 1.6), (125, 0.78, 1.6),
    (155, 0.70, 1.6), (119, 0.74, 1.6), (74, 0.74, 2.5), (124, 0.70, 4.0), (225, 0.81, 2.0),
]  # fmt: skip
_IRCADB_NOTE = (
    "3D-IRCADb's 20 scans are reported to be LiTS's cases 28 to 47, so they are no external test set for a "
    "model trained on all of LiTS. Converting LiTS with `--exclude lits_{28..47}` omits them."
)
_LIVER = {"liver": 1, "tumour": 2}
_CHAOS_ORGANS = {"liver": 1, "right kidney": 2, "left kidney": 3, "spleen": 4}
_CHAOS_GREY_RANGES = {1: (55, 70), 2: (110, 135), 3: (175, 200), 4: (240, 255)}
_CHAOS_LABEL_BY_GREY = {
    grey: label for label, (low, high) in _CHAOS_GREY_RANGES.items() for grey in range(low, high + 1)
}


def _make_chaos_layout(
    part: str, directory: str, channels: Mapping[str, str], labels: Labels, values: Values
) -> Layout:
    return Layout(
        f"CHAOS_{part}",
        {name: f"**/{directory}/{subdirectory}" for name, subdirectory in channels.items()},
        labels,
        Mask(f"**/{directory}/Ground", values),
        alignment="auto",
        prefix=f"chaos_{part.lower()}_",
        published_cases=20,
        allow_unlabelled=True,
    )


LAYOUTS = {
    "lits": Layout(
        "LiTS",
        {"CT": "**/volume-{case}.nii"},
        _LIVER,
        Mask("**/segmentation-{case}.nii", {1: 1, 2: 2}),
        alignment="auto",  # the masks of cases 48 to 52 have wrong headers
        prefix="lits_",
        published_cases=131,
        true_spacings={
            f"lits_{number}": _IRCADB_SCANS[patient - 1] for patient, number in LITS_NUMBER_OF_IRCADB.items()
        },
        note=_IRCADB_NOTE,
    ),
    "ircadb": Layout(
        "IRCADb",
        {"CT": "**/3Dircadb1.{case}/**/PATIENT_DICOM"},
        _LIVER,
        Mask("**/3Dircadb1.{case}/**/MASKS_DICOM/liver", 1),
        # livertumor, livertumors, livertumor01, ...; not cysts, nor the tumours of other organs
        overlay=Mask("**/3Dircadb1.{case}/**/MASKS_DICOM/livertumor*", 2),
        alignment="auto",
        prefix="ircadb_",
        published_cases=20,
        note=_IRCADB_NOTE,
    ),
    "chaos-ct": _make_chaos_layout("CT", "CT/{case}", {"CT": "DICOM_anon"}, {"liver": 1}, 1),
    "chaos-t1": _make_chaos_layout(
        "T1",
        "MR/{case}/T1DUAL",
        {"T1in": "DICOM_anon/InPhase", "T1out": "DICOM_anon/OutPhase"},
        _CHAOS_ORGANS,
        _CHAOS_LABEL_BY_GREY,
    ),
    "chaos-t2": _make_chaos_layout("T2", "MR/{case}/T2SPIR", {"T2": "DICOM_anon"}, _CHAOS_ORGANS, _CHAOS_LABEL_BY_GREY),
    "brats2021": Layout(
        "BraTS2021",
        {name: f"**/BraTS2021_{{case}}_{name}.nii.gz" for name in ("T1", "T1ce", "T2", "FLAIR")},
        {"whole tumour": (1, 2, 3), "tumour core": (2, 3), "enhancing tumour": (3,)},
        Mask("**/BraTS2021_{case}_seg.nii.gz", {2: 1, 1: 2, 4: 3}),  # oedema, necrosis, enhancing
        prefix="BraTS2021_",
        regions_class_order=(1, 2, 3),
        published_cases=1251,
    ),
    "isles2022": Layout(
        "ISLES2022",
        {name: f"**/sub-strokecase{{case}}_ses-0001_{name}.nii.gz" for name in ("DWI", "ADC", "FLAIR")},
        {"lesion": 1},
        Mask("**/sub-strokecase{case}_ses-0001_msk.nii.gz", 1),
        alignment="position",
        prefix="isles2022_",
        published_cases=250,
    ),
    "fcd2023": Layout(
        "FCD2023",
        {"FLAIR": "**/sub-{case}/anat/*_FLAIR.nii.gz", "T1": "**/sub-{case}/anat/*_T1w.nii.gz"},
        {"lesion": 1},
        Mask("**/sub-{case}/anat/*_FLAIR_roi.nii.gz", 1),
        alignment="position",
        prefix="fcd2023_",
        published_cases=85,
        allow_unlabelled=True,  # the healthy controls
    ),
    "ich2020": Layout(
        "ICH2020",
        {"CT": "**/ct_scans/{case}.nii"},
        {"haemorrhage": 1},
        Mask("**/masks/{case}.nii", 1),
        alignment="auto",
        prefix="ich2020_",
        published_cases=75,
    ),
    "instance2022": Layout(
        "INSTANCE2022",
        {"CT": "**/data/{case}.nii.gz"},
        {"haemorrhage": 1},
        Mask("**/label/{case}.nii.gz", 1),
        alignment="auto",
        prefix="instance2022_",
        published_cases=100,
    ),
}
