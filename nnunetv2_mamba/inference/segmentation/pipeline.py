"""The `segment` function: it finds the cases, and segments each one that is not finished."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from nnunetv2_mamba.evaluation.provenance import find_prompts_json
from nnunetv2_mamba.inference.segmentation.dicom_discovery import DicomFinder
from nnunetv2_mamba.inference.segmentation.discovery import find_cases
from nnunetv2_mamba.inference.segmentation.inputs import InputCase, name_cases
from nnunetv2_mamba.inference.segmentation.messages import ErrorFormatter
from nnunetv2_mamba.inference.segmentation.model import locate_model
from nnunetv2_mamba.inference.segmentation.prompts import PromptFinder
from nnunetv2_mamba.inference.segmentation.results import (
    SegmentedCase,
    check_output_directory,
    lock_output_directory,
    read_record,
    write_tables,
)
from nnunetv2_mamba.inference.segmentation.runner import CaseRunner
from nnunetv2_mamba.inference.segmentation.scratch import ScratchDirectory
from nnunetv2_mamba.inference.segmentation.segmenter import Segmenter
from nnunetv2_mamba.inference.segmentation.series_selection import describe_series, parse_selectors
from nnunetv2_mamba.io.archives import is_zip_file
from nnunetv2_mamba.utils.atomic import create_temporary_directory
from nnunetv2_mamba.utils.errors import InputError


def segment(
    model: Path | str,
    source: Path | str,
    output: Path | str | None = None,
    *,
    images: Sequence[str] | str = (),
    layout: str | None = None,
    series: Sequence[str | int] | str | int = (),
    masks: Path | str | None = None,
    organs: Sequence[str | int] | str | int = (),
    oracle: bool = False,
    labels: Mapping[str, int | Iterable[int]] | None = None,
    configuration: str | None = None,
    folds: Sequence[int | str] | int | str | None = None,
    checkpoint: str = "checkpoint_final",
    device: str | None = None,
    use_mirroring: bool = True,
    use_operating_point: bool = True,
    keep_names: bool = False,
    overwrite: bool = False,
    on_result: Callable[[SegmentedCase], None] | None = None,
) -> list[SegmentedCase]:
    """Segment scans, and write each one's mask, lesion map, table, page and, for DICOM, DICOM-SEG.

    Args:
        model: A trained model's directory or exported zip file, ours or stock.
        source: An image file, a DICOM directory or zip file, or a directory of cases. It is only read.
        output: A new directory, or that of an earlier call, whose finished cases are skipped. None is a dry run,
            which only finds the cases and their series.
        images: One "CHANNEL=PATTERN" per channel, with the patterns of `convert`, relative to `source`.
        layout: Instead of `images`, a layout of `convert`, such as "isles2022".
        series: "[CHANNEL=]SERIES": a DICOM series' ID, its number, or part of its description.
        masks: For a model with a prompt channel, a directory of organ masks; for one case, also a file.
        organs: The organ's values or structure names in `masks`. By default, all the foreground.
        oracle: Accept ground truth as `masks`, and mark the results.
        labels: The value or values of each label whose lesions are listed. By default, all but the organs.
        configuration: Selects among several models in `model`: a name such as "3d_fullres", or a directory's.
        folds: The folds to average. By default, all that have the checkpoint.
        checkpoint: The checkpoint's file name.
        device: Such as "cpu" or "cuda:1". By default, a GPU if there is one.
        use_mirroring: Average over mirrored copies, as nnU-Net does by default.
        use_operating_point: Apply the operating point that `calibrate` stored, if there is one.
        keep_names: Name cases after their files, and give paths in errors. Both can identify patients.
        overwrite: Replace results that were edited after an earlier call, if they are out of date.
        on_result: Called with each case's outcome as soon as it is known.

    Returns:
        Every case's outcome. A case that cannot be segmented has the status "failed", and raises nothing.

    Raises:
        InputError: If the model or an option cannot be used, or there is no case.

    Example:
        >>> for case in segment("liver_model.zip", "pacs_export", "results"):
        ...     print(case.name, case.status, [lesion.volume_cm3 for lesion in case.lesions])
    """
    source_path, model_path = _make_absolute(source), _make_absolute(model)
    directory, mask_path = (None if path is None else _make_absolute(path) for path in (output, masks))
    with ExitStack() as stack:
        temporary = stack.enter_context(create_temporary_directory(Path(tempfile.gettempdir()), "mamba-segment-"))
        scratch, model_scratch = ScratchDirectory(temporary / "input"), ScratchDirectory(temporary / "model")
        formatter = ErrorFormatter(scratch, keep_names)
        try:
            if directory:
                check_output_directory(directory, [*filter(None, [source_path, model_path, mask_path])])
            model_root = model_scratch.extract(model_path) if is_zip_file(model_path) else model_path
            trained = locate_model(model_root, configuration)
            if (mask_path or organs or oracle) and (mask_path is None or trained.dataset.prompt_channel is None):
                raise InputError("--masks is for models with a prompt channel, and --organ and --oracle need it")
            finder = DicomFinder(trained.channels, parse_selectors(_list_texts(series), trained.channels), keep_names)
            excluded = [*filter(None, [model_path, mask_path])]
            cases = find_cases(source_path, _list_texts(images), layout, finder, scratch, excluded)
            runner = None
            if directory and any(case.error is None for case in cases):
                prompts = PromptFinder(mask_path, _list_texts(organs), oracle, cases) if mask_path else None
                segmenter = Segmenter(
                    trained,
                    labels=labels,
                    folds=None if folds is None else _list_texts(folds),
                    checkpoint=checkpoint,
                    device=device,
                    use_mirroring=use_mirroring,
                    use_operating_point=use_operating_point,
                )
                is_oracle = oracle or trained.dataset.prompt_is_oracle
                if trained.dataset.prompt_channel is not None:  # the input may be an output of `add-prompts`
                    is_oracle |= find_prompts_json(cases[0].location.parent).prompt_is_oracle
                stack.enter_context(lock_output_directory(directory, trained.dataset, is_oracle))
                runner = CaseRunner(directory, segmenter, prompts, is_oracle, overwrite)
        except (InputError, OSError) as error:
            message = formatter.format_error(error, [*filter(None, [source_path, directory, mask_path])])
            raise InputError(model_scratch.restore_paths(message)) from None
        outcomes = []
        for name, case in name_cases(cases, keep_names).items():
            outcomes.append(_process_case(name, case, runner, formatter))
            if on_result:
                on_result(outcomes[-1])
        if runner:
            write_tables(runner.directory, outcomes)
        return outcomes


def _process_case(name: str, case: InputCase, runner: CaseRunner | None, formatter: ErrorFormatter) -> SegmentedCase:
    source = Path(formatter.scratch.restore_paths(str(case.location)))
    try:
        if case.error:
            raise case.error
        if runner:
            return runner.run(name, case, source)
        series = [describe_series(each, formatter.keep_names) for each in case.sources if not isinstance(each, Path)]
        return SegmentedCase(name, "pending", source, notes=[*case.notes, *series])
    except Exception as error:  # also a library's own, such as a GPU's lack of memory, must not stop the other cases
        message = formatter.format_case_error(error, case)
        if runner and read_record(runner.directory, name):
            message += " (The results of an earlier run remain.)"
        return SegmentedCase(name, "failed", source, error=message)


def _make_absolute(path: Path | str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _list_texts(values: Sequence[str | int] | str | int) -> list[str]:
    return [str(values)] if isinstance(values, str | int) else list(map(str, values))
