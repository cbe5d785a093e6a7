"""Takes one case from its input files to its published results, unless it is finished."""

from dataclasses import dataclass
from pathlib import Path

from nnunetv2_mamba.inference.segmentation import results
from nnunetv2_mamba.inference.segmentation.case_files import can_write_dicom_seg, write_case_files
from nnunetv2_mamba.inference.segmentation.inputs import InputCase, hash_file, hash_texts
from nnunetv2_mamba.inference.segmentation.loading import load_case
from nnunetv2_mamba.inference.segmentation.prompts import CasePrompt, PromptFinder
from nnunetv2_mamba.inference.segmentation.segmenter import Segmenter
from nnunetv2_mamba.utils.atomic import create_temporary_directory

ORACLE_NOTE = "ORACLE: the prompts, here or in training, come from ground truth. Results will not generalise."


@dataclass(frozen=True)
class CaseRunner:
    """The state that all cases of a run share.

    Attributes:
        directory: The locked output directory.
        segmenter: The model.
        prompts: The organ masks, if the user gave any.
        is_oracle: Whether prompts derive from ground truth.
        overwrite: Whether out-of-date results are replaced even if they were edited.
    """

    directory: Path
    segmenter: Segmenter
    prompts: PromptFinder | None
    is_oracle: bool
    overwrite: bool

    def run(self, name: str, case: InputCase, source: Path) -> results.SegmentedCase:
        """Segment the case `name` or skip it. `source` is passed on to the outcome."""
        masks = self.prompts.find_masks(case) if self.prompts else []
        options = [(hash_file(mask.path), mask.values) for mask in masks], self.is_oracle, case.true_spacing
        fingerprint = hash_texts(
            [self.segmenter.fingerprint, *case.digests, repr(options), repr(can_write_dicom_seg())]
        )
        record = results.read_record(self.directory, name)
        is_skipped = record is not None and results.is_finished(self.directory, record, fingerprint)
        if record is None or not is_skipped:
            self._check_replaceable(name)
            prompt = CasePrompt(masks, self.prompts.ground_truth) if self.prompts else None
            record = self._segment(name, case, prompt, fingerprint)
        return results.SegmentedCase(
            name,
            "skipped" if is_skipped else "segmented",
            source,
            mask=self.directory / f"{name}{results.MASK_EXTENSION}",
            report=self.directory / name / results.PAGE_NAME,
            lesions=record.lesions,
            burdens=record.burdens,
            notes=record.notes,
        )

    def _segment(self, name: str, case: InputCase, prompt: CasePrompt | None, fingerprint: str) -> results.CaseRecord:
        loaded = load_case(case, self.segmenter.model, prompt)
        loaded.notes += [ORACLE_NOTE] if self.is_oracle else []
        labels, lesion_map = self.segmenter.segment_case(name, loaded)
        with create_temporary_directory(self.directory, ".incomplete-") as temporary:
            (staging := temporary / "output").mkdir()
            write_case_files(staging, name, loaded, labels, lesion_map, self.segmenter.settings)
            record = results.CaseRecord(
                fingerprint=fingerprint, lesions=lesion_map.lesions, burdens=lesion_map.burdens, notes=loaded.notes
            )
            self._check_replaceable(name)  # again, since prediction can take minutes
            results.publish_case(staging, self.directory, name, record)
        return record

    def _check_replaceable(self, name: str) -> None:
        if not self.overwrite:
            results.check_replaceable(self.directory, name)
