"""Exports a trained model: converts it, verifies it, optionally quantises and scores it, and writes the file."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from nnunetv2_mamba.evaluation.provenance import find_prompts_json
from nnunetv2_mamba.inference.export.dice import find_labelled_cases, measure_dice
from nnunetv2_mamba.inference.export.graph import convert_network
from nnunetv2_mamba.inference.export.quantization import quantize_model
from nnunetv2_mamba.inference.export.runtime import (
    OnnxNetwork,
    compute_logits,
    compute_reference_logits,
    make_test_patches,
    measure_patch_seconds,
)
from nnunetv2_mamba.inference.export.source_model import SourceModel
from nnunetv2_mamba.io.model_directory import read_fold_record
from nnunetv2_mamba.utils.atomic import write_atomically
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list

LOGIT_TOLERANCE = 1e-3  # of the float32 graph, absolute
DICE_TOLERANCE = 0.01  # a larger loss gets a note
PYTORCH, FLOAT32, INT8 = "PyTorch", "ONNX float32", "ONNX int8"


@dataclass
class Measurement:
    """One form of a model.

    Attributes:
        size_bytes: Of the ONNX file, or of PyTorch's weights.
        logit_error: The largest absolute difference from PyTorch's logits on the test patches.
        patch_seconds: The median wall time per patch, on this CPU.
        dice: The mean per label. Empty without cases, and for a form that is neither PyTorch's nor written.
    """

    size_bytes: int
    logit_error: float
    patch_seconds: float
    dice: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class ExportReport:
    """The result of `export_model`.

    Attributes:
        measurements: By the form's name. PyTorch's is first, and the written form is last.
        dice_changes: Per label that both have a Dice for: the written form's minus PyTorch's.
        case_count: The cases behind the Dice scores.
        notes: Caveats for the user.
    """

    measurements: dict[str, Measurement]
    dice_changes: dict[str, float]
    case_count: int
    notes: list[str]


def export_model(
    model_directory: Path | str,
    output: Path | str,
    *,
    fold: int | str | None = None,
    checkpoint: str = "checkpoint_final",
    int8: bool = False,
    images: Path | str | None = None,
    references: Path | str | None = None,
    cases: list[str] | None = None,
    overwrite: bool = False,
) -> ExportReport:
    """Write one fold of a trained model as an ONNX file.

    Args:
        model_directory: Contains plans.json, dataset.json and the `fold_*` directories.
        output: The file to write, with the extension .onnx.
        fold: A number or "all". Required if the model has several folds.
        checkpoint: The file in the fold's directory, with or without its extension.
        int8: Quantise the matrix products.
        images: A directory of scans on which to compare the file's Dice with PyTorch's.
        references: The directory of their labels.
        cases: The cases of `images` to use. By default, all.
        overwrite: Replace an existing `output`.

    Returns:
        The size, error, speed and Dice of each form.

    Raises:
        InputError: If an input is unusable, or ONNX Runtime's float32 logits differ from PyTorch's by more than
            `LOGIT_TOLERANCE`. Nothing is written then.

    Example:
        >>> export_model("PromptMambaTrainer__nnUNetPlans__3d_fullres", "liver.onnx", fold=0, int8=True)
    """
    model_directory, output = Path(model_directory), Path(output)
    _check_output(output, overwrite)
    if bool(images) != bool(references) or (cases and not images):
        raise InputError("Measuring Dice needs both --images and --references.")
    labelled_cases = find_labelled_cases(Path(images), Path(references), cases) if images and references else {}
    source = SourceModel(model_directory, fold, checkpoint)
    notes = _list_case_notes(source, model_directory, Path(images), labelled_cases) if images else []

    output.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(output) as partial_path:
        # What can fail on the user's files comes before the conversion.
        partial_path.touch()
        expected_dice = measure_dice(source, labelled_cases, PYTORCH) if labelled_cases else {}
        model, exported_network, measurements = _convert_and_measure(source, int8)
        source.use_network(exported_network)
        form = INT8 if int8 else FLOAT32
        actual_dice = measure_dice(source, labelled_cases, form) if labelled_cases else {}
        partial_path.write_bytes(model.SerializeToString())

    measurements[PYTORCH].dice, measurements[form].dice = expected_dice, actual_dice
    changes = {
        label: actual - expected
        for label, expected in expected_dice.items()
        if expected is not None and (actual := actual_dice[label]) is not None
    }
    if degraded_labels := [label for label, change in changes.items() if change < -DICE_TOLERANCE]:
        notes.append(f"The file loses more than {DICE_TOLERANCE} Dice for {format_truncated_list(degraded_labels)}.")
    if int8 and not labelled_cases:
        notes.append("Quantisation changes the masks. To measure the change in Dice, pass --images and --references.")
    return ExportReport(measurements, changes, len(labelled_cases), notes)


def _check_output(output: Path, overwrite: bool) -> None:
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise InputError(f"The output must be a file with the extension .onnx; got {output}.")
    if output.exists() and not overwrite:
        raise InputError(f"{output} exists; name a new file, or pass --overwrite.")


def _list_case_notes(source: SourceModel, model_directory: Path, images: Path, cases: Collection[str]) -> list[str]:
    notes, record = [], read_fold_record(model_directory / f"fold_{source.folds[0]}")
    if source.prompts.prompt_is_oracle or find_prompts_json(images).prompt_is_oracle:
        notes.append("Oracle prompts: these Dice scores do not show how the model performs on unlabelled scans.")
    if record and (overlap := set(cases) & set(record.training_cases)):
        notes.append(f"The fold was trained on {format_truncated_list(overlap)}, so the Dice scores are not held out.")
    return notes


def _convert_and_measure(
    source: SourceModel, int8: bool
) -> tuple[onnx.ModelProto, OnnxNetwork, dict[str, Measurement]]:
    """Returns the model to write, the network that runs it, and the measurements without Dice."""
    network, metadata = source.network, source.get_metadata()
    patches = make_test_patches(network.input_channels, source.patch_size)
    expected_logits = compute_reference_logits(network, patches)
    if not expected_logits.isfinite().all():
        raise InputError("The checkpoint gives NaN or infinite logits in PyTorch, so it was not exported.")
    weight_bytes = sum(weight.nbytes for weight in network.parameters())
    measurements = {PYTORCH: Measurement(weight_bytes, 0.0, measure_patch_seconds(network, patches[:1]))}

    def load_and_measure(model: onnx.ModelProto, form: str, tolerance: float) -> OnnxNetwork:
        _set_metadata(model, metadata | {"precision": "int8" if form == INT8 else "float32"})
        onnx.checker.check_model(model)
        exported_network = OnnxNetwork(model)
        error = float((compute_logits(exported_network, patches) - expected_logits).abs().max())
        if not error < tolerance:  # also true for NaN
            raise InputError(
                f"The {form} logits differ from PyTorch's by {error:.1e}, and the tolerance is {tolerance:g}. "
                "No file was written."
            )
        measurements[form] = Measurement(model.ByteSize(), error, measure_patch_seconds(exported_network, patches[:1]))
        return exported_network

    model = convert_network(network, source.patch_size)
    exported_network = load_and_measure(model, FLOAT32, LOGIT_TOLERANCE)
    if int8:
        del exported_network  # frees the session's buffers
        model = quantize_model(model)
        exported_network = load_and_measure(model, INT8, math.inf)
    return model, exported_network, measurements


def _set_metadata(model: onnx.ModelProto, metadata: dict[str, Any]) -> None:
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
