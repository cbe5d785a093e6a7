import json
import re

import numpy as np
import pytest
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunetv2_mamba.cli.main import main
from nnunetv2_mamba.planning import sizing
from nnunetv2_mamba.utils.memory import PeakMemoryTracker
from tests.tiny import build_prompt_mamba
from tests.workspace import edit_json


@pytest.fixture
def run_plan(workspace, capsys):
    """A function that runs `plan` on the plans of a full-size CT. It returns the 3d_fullres entry and the output."""
    entry = {
        "median_image_size_in_voxels": [400, 512, 512],
        "spacing": [1.0, 0.8, 0.8],
        "patch_size": [128] * 3,
    }
    workspace.write_plans(name="large")
    directory = workspace.get_preprocessed_directory()

    def enlarge_images(plans):
        plans["configurations"]["3d_fullres"].update(entry, mamba={"backbone": str(workspace.backbone)})
        sizing.set_patch_size(plans["configurations"]["3d_fullres"], entry["patch_size"])

    edit_json(directory / "large.json", enlarge_images)
    (directory / "mambaPlans.json").unlink(missing_ok=True)

    def run(*arguments):
        capsys.readouterr()
        failed = main(["plan", "1", "-p", "large", *arguments])
        output = "".join(capsys.readouterr())
        if failed:
            return None, output
        return json.loads((directory / "mambaPlans.json").read_text())["configurations"]["3d_fullres"], output

    return run


def test_the_estimated_time_follows_the_length_of_the_run(run_plan):
    hours = []
    for num_epochs in (2, 6):
        _, output = run_plan("--overwrite", "--set", f"num_epochs={num_epochs}", "iterations_per_epoch=3000")
        hours.append(int(re.search(r"(\d+) hours on 2 CPU cores", output)[1]))
    assert hours[0] > 5 and hours[1] == pytest.approx(3 * hours[0], abs=2)


def test_individual_settings_reuse_the_preprocessed_data(run_plan):
    entry, output = run_plan("--set", "num_epochs=20", "depths=1,1,2,2", "prompt=none", "prompt_labels=organ")
    assert entry["mamba"].items() >= {"num_epochs": 20, "depths": [1, 1, 2, 2], "prompt": "none"}.items()
    assert "nnUNetv2_train 1 3d_fullres 0 -tr PromptMambaTrainer -p mambaPlans" in output
    assert "nnUNetv2_preprocess" not in output


@pytest.mark.parametrize("spacings", [((1, 1, 1), (0.8, 0.7, 0.7)), ((6, 1, 1), (5, 0.7, 0.7)), ((1, 1, 6), (1, 1, 5))])
def test_the_faster_resampling_of_predictions_gives_nnunets_values(run_plan, workspace, spacings):
    stock = PlansManager(str(workspace.get_preprocessed_directory() / "large.json")).get_configuration("3d_fullres")
    fast, logits = ConfigurationManager(run_plan()[0]), torch.randn(3, 9, 20, 17)
    assert fast.resampling_fn_probabilities.func != stock.resampling_fn_probabilities.func
    results = [each.resampling_fn_probabilities(logits, (11, 29, 24), *spacings) for each in (fast, stock)]
    np.testing.assert_allclose(*results, atol=1e-4)


def test_the_cpu_preset_requires_preprocessing_and_keeps_the_unet_valid(run_plan):
    entry, output = run_plan("--preset", "cpu")
    assert np.prod(entry["patch_size"]) <= 200_000 and np.prod(entry["median_image_size_in_voxels"]) <= 1e6
    assert "nnUNetv2_preprocess -d 1 -plans_name mambaPlans -c 3d_fullres" in output and "-device cpu" in output
    with torch.device("meta"):
        unet = get_network_from_plans(*entry["architecture"].values(), 1, 3, False, False)
        assert list(unet(torch.empty(1, 1, *entry["patch_size"])).shape[2:]) == entry["patch_size"]
    assert (
        run_plan("--preset", "cpu", "--overwrite", "--set", "num_epochs=3")[0]["data_identifier"]
        == entry["data_identifier"]
    )


@pytest.mark.parametrize("trainer", ["PromptMambaTrainer", "CenterMambaSAMTrainer"])
def test_memory_presets_fill_their_budget(run_plan, trainer):
    entry, output = run_plan("--preset", "gpu-24gb", "-tr", trainer)
    assert 14 < float(output.split(" GB traced")[0].split()[-1]) < 21
    assert np.prod(entry["patch_size"]) > 128**3 and entry["batch_size"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "epochs=3"], "Known: num_epochs"),
        (["--set", "patch_size=64,64"], "takes 3 numbers"),
        (["--name", "nnUNetPlans", "--overwrite"], "exists"),
        (["--name", "../up"], "is invalid"),
        (["-c", "3d"], "no configuration 3d"),
        (["-tr", "nnUNetTrainer"], "is not a PromptMambaTrainer"),
        (["-tr", "PromptMambaTrainer_5epochs", "--set", "num_epochs=3"], "fixes num_epochs"),
        (["--preset", "gpu-8gb", "--set", "patch_size=320,320,320"], "Set a smaller patch_size"),
    ],
)
def test_invalid_arguments_write_nothing(run_plan, workspace, arguments, message):
    before = {path: path.read_bytes() for path in workspace.get_preprocessed_directory().glob("*.json")}
    entry, output = run_plan(*arguments)
    assert entry is None and message in output
    assert {path: path.read_bytes() for path in workspace.get_preprocessed_directory().glob("*.json")} == before


def test_peak_memory_counts_live_tensors_once():
    with PeakMemoryTracker() as memory:
        first = torch.zeros(1000)
        second = first.view(10, 100).add_(1) * 2
        del first, second
        torch.zeros(500)
    assert (memory.peak, memory.live_bytes) == (8000, 0)


def test_the_trace_agrees_with_a_real_step():
    network, patch = build_prompt_mamba(deep_supervision=True).cpu(), (32, 64, 64)
    with PeakMemoryTracker() as real:
        network(torch.randn(2, 1, *patch))[0].softmax(1).square().mean().backward()
    network.zero_grad()
    assert 1 <= sizing.trace_peak_bytes(network.to("meta"), 1, 3, 2, patch) / real.peak < 2
