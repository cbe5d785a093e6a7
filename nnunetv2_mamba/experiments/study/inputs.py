"""Prepares the scans that a study predicts besides its validation cases: perturbed copies and external test sets."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from nnunetv2_mamba.evaluation.perturb import perturb
from nnunetv2_mamba.evaluation.settings import DEGRADATIONS
from nnunetv2_mamba.experiments.study.dataset import PreprocessedDataset
from nnunetv2_mamba.experiments.study.design import CALIBRATED, VALIDATION, Study
from nnunetv2_mamba.experiments.study.external import convert_external_set, read_external_set
from nnunetv2_mamba.experiments.study.records import compute_digest
from nnunetv2_mamba.io.dataset_json import PromptsJson
from nnunetv2_mamba.io.discovery import find_images
from nnunetv2_mamba.planning.intensities import get_channel_expectations
from nnunetv2_mamba.utils.atomic import create_directory_atomically
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import write_json


@dataclass(frozen=True)
class ScanSet:
    """Scans that every run predicts."""

    name: str
    key: str  # the name of its directory of predictions; it changes if the scans do
    scans: dict[int, Path]  # by fold
    references: Path
    labels: dict[str, list[int]] | None = None

    def get_prediction_directory(self, fold_directory: Path) -> Path:
        """Get the directory of a run's predictions. It exists only once they are complete."""
        return fold_directory / "predictions" / self.key


def prepare_scan_sets(study: Study, dataset: PreprocessedDataset, num_workers: int | None) -> list[ScanSet]:
    """Write the perturbed and the external scans, unless an earlier call has.

    Args:
        study: The study, with the dataset's full name.
        dataset: Its dataset.
        num_workers: The number of processes, or None for the default.

    Returns:
        One set per perturbation, then one per external test set.
    """
    reserved = [VALIDATION, *DEGRADATIONS, *[CALIBRATED] * study.calibrate]
    names = reserved + [path.stem for path in study.external]
    if len(set(names)) < len(names):
        raise InputError(f"the names of --external files must differ from each other and from {', '.join(reserved)}")
    directory = study.output / "inputs" / study.dataset
    study.output.mkdir(parents=True, exist_ok=True)
    with FileLock(study.output / ".inputs.lock"):
        scan_sets = [_prepare_external_set(path, study, dataset, directory) for path in study.external]
        if not study.robustness:
            return scan_sets
        copies = {fold: _perturb_fold(dataset, fold, directory, num_workers) for fold in study.folds}
    return [
        ScanSet(kind, kind, {fold: path / kind for fold, path in copies.items()}, dataset.references)
        for kind in DEGRADATIONS
    ] + scan_sets


def _perturb_fold(dataset: PreprocessedDataset, fold: int, directory: Path, num_workers: int | None) -> Path:
    cases, description = sorted(dataset.read_split(fold)["val"]), dataset.description
    output = directory / f"perturbed-{compute_digest(cases)}"
    if not output.exists():
        raw_scans = dataset.find_raw_scans()
        with tempfile.TemporaryDirectory() as scans:
            write_json(description.model_dump(include=set(PromptsJson.model_fields)), Path(scans, "prompts.json"))
            for case in cases:
                if case not in raw_scans:
                    raise InputError(f"{dataset.directory.name} in nnUNet_raw has no scan for {case}")
                for index, path in enumerate(raw_scans[case]):
                    shutil.copyfile(path, Path(scans, f"{case}_{index:04d}{description.file_ending}"))
            perturb(scans, output, workers=num_workers)
    return output


def _prepare_external_set(path: Path, study: Study, dataset: PreprocessedDataset, directory: Path) -> ScanSet:
    external, description = read_external_set(path), dataset.description
    files = [*find_images(external.images).values(), *find_images(external.references).values()]
    versions = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    key = f"external-{compute_digest([external.model_dump(mode='json', exclude={'labels'}), versions])}"
    if not (directory / key).exists():
        plans = dataset.read_plans(next(iter(study.models.values())).plans)
        schemes = plans.get_configuration(study.configuration).normalization_schemes
        names = [name for _, name in sorted(description.channel_names.items())]
        channels = get_channel_expectations(plans.plans, schemes, names)
        with create_directory_atomically(directory / key) as staging:
            convert_external_set(external, description, channels, dataset.find_raw_scans(), staging)
    mapped_values = set(external.label_mapping.values())
    labels = external.labels or {
        name: list(values) for name, values in description.regions.items() if mapped_values.intersection(values)
    }
    scans = dict.fromkeys(study.folds, directory / key / "scans")
    return ScanSet(path.stem, key, scans, directory / key / "references", labels)
