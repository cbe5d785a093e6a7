import json

import numpy as np
import pytest
import SimpleITK as sitk

from nnunetv2_mamba.evaluation.provenance import find_prompts_json
from nnunetv2_mamba.experiments.study.external import convert_external_set, read_external_set
from nnunetv2_mamba.io.dataset_json import DatasetJson
from nnunetv2_mamba.planning.intensities import ChannelExpectation
from nnunetv2_mamba.utils.errors import InputError
from tests.workspace import read_voxels

MRI = np.arange(1001, 2001, dtype=np.int16).reshape(10, 10, 10)
MASK = np.select([MRI > 1800, MRI > 1500], [126, 63]).astype(np.uint8)
CT_CHANNEL = ChannelExpectation("CT", "CTNormalization", (-20, 180), True)


def write(array, path):
    path.parent.mkdir(exist_ok=True)
    sitk.WriteImage(sitk.GetImageFromArray(array), path)
    return path


def convert(directory, prompt_channel=None, training_scan=MRI // 2, **overrides):
    write(MRI, directory / "mri" / "a_0000.nrrd")
    write(MASK, directory / "masks" / "a.nrrd")
    description = {"images": "mri", "references": "masks", "label_mapping": {"63": 1, "126": 0}}
    description["intensities"] = [{"percentiles": [0, 100]}]
    (directory / "set.json").write_text(json.dumps(description | overrides))
    dataset = DatasetJson(labels={"background": 0, "liver": 1}, file_ending=".nii.gz", prompt_channel=prompt_channel)
    channels = [CT_CHANNEL] + [ChannelExpectation("noNorm", "NoNormalization", (0, 1), False)] * bool(prompt_channel)
    training_scans = {"b": [write(training_scan, directory / "b_0000.nii.gz")]}
    (directory / "output").mkdir()
    convert_external_set(
        read_external_set(directory / "set.json"), dataset, channels, training_scans, directory / "output"
    )
    return directory / "output"


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ({"percentiles": [0, 100]}, (MRI - 1001) / 999 * 200 - 20),
        ({"window": [1200, 1400], "target": [0, 100]}, ((MRI - 1200) / 2).clip(0, 100)),
    ],
)
def test_intensities_and_labels_are_mapped(tmp_path, mapping, expected):
    output = convert(tmp_path, intensities=[mapping])
    np.testing.assert_allclose(read_voxels(output / "scans" / "a_0000.nii.gz"), expected, atol=1e-4)
    np.testing.assert_array_equal(read_voxels(output / "references" / "a.nii.gz"), MASK == 63)


def test_a_prompt_keeps_its_values_and_its_oracle_flag(tmp_path):
    write((MASK > 0).astype(np.uint8), tmp_path / "mri" / "a_0001.nrrd")
    (tmp_path / "mri" / "prompts.json").write_text('{"prompt_channel": 1, "prompt_is_oracle": true}')
    scans = convert(tmp_path, prompt_channel=1) / "scans"
    assert np.array_equal(read_voxels(scans / "a_0001.nii.gz"), MASK > 0) and find_prompts_json(scans).prompt_is_oracle


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"intensities": ["unchanged"]}, "does not fit the channel 'CT'"),
        ({"intensities": []}, "one entry per image channel"),
        ({"intensities": [{"window": [5, 1]}]}, "either window or percentiles"),
        ({"label_mapping": {"63": 1}}, "contains the value 126"),
        ({"label_mapping": {"63": 1, "126": 7}}, "has the value 7"),
        ({"prompt_channel": 1}, "add-prompts"),
        ({"training_scan": MRI[::-1].astype(np.float32)}, "is not external"),
    ],
)
def test_an_unusable_test_set_is_rejected(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        convert(tmp_path, **overrides)
