"""The names that users type, import or have stored. Each list may only grow."""

import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from nnunetv2_mamba.cli.main import main
from nnunetv2_mamba.evaluation.summary import load_summary
from nnunetv2_mamba.planning.presets import load_preset
from nnunetv2_mamba.planning.settings import Settings
from nnunetv2_mamba.training.optimization import build_optimizer
from nnunetv2_mamba.training.plans import find_trainer
from tests.tiny import build_prompt_mamba
from tests.workspace import STORED_DIRECTORY, TRAINERS

ROOT = Path(__file__).parents[1]
IMPORT_PATHS = [
    "datasets.checks:check_folder",
    "datasets.conversion:convert",
    "datasets.layouts:LAYOUTS",
    "evaluation.burden:list_lesions",
    "evaluation.calibrate:calibrate",
    "evaluation.compare:compare",
    "evaluation.evaluate:evaluate",
    "evaluation.operating_point:read_operating_point",
    "evaluation.overlay:draw_overlay",
    "evaluation.perturb:perturb",
    "evaluation.probabilities:compute_label_map",
    "evaluation.search:ArrayCase",
    "evaluation.search:search_operating_point",
    "evaluation.settings:Objective",
    "evaluation.summary:load_summary",
    "inference.export.exporter:export_model",
    "inference.prediction:ScanPredictor",
    "networks:CenterMambaSAM",
    "networks:PromptMambaAF",
    "ops:selective_scan",
    "training.prompt_mamba_trainer:PromptMambaTrainer",
]
EPOCH_COUNTS = (1, 5, 10, 20, 50, 100, 250, 500, 2000)
VARIANTS = {
    "PromptMambaTrainer": "paper baseline plusPrompt plusMamba plusCSA plusSSA plusFilter "
    "noPrompt randomPrompt noMamba",
    "CenterMambaSAMTrainer": "paper base plusA plusAB",
}
PRESETS = ("cpu", "gpu-8gb", "gpu-24gb", "gpu-40gb", "prompt-mamba-paper", "centermamba-paper")
FLAGS = {
    "demo": "-o --output -tr",
    "doctor": "--dataset-json",
    "convert": "",
    "convert lits": "-d --name -np --workers --exclude --allow-unlabelled --align",
    "convert ircadb": "-d --name -np --workers --exclude --allow-unlabelled --align",
    "convert chaos-ct": "-d --name -np --workers --exclude --allow-unlabelled --align",
    "convert chaos-t1": "-d --name -np --workers --exclude --allow-unlabelled --align",
    "convert chaos-t2": "-d --name -np --workers --exclude --allow-unlabelled --align",
    "convert brats2021": "-d --name -np --workers --exclude --allow-unlabelled --align",
    "convert isles2022": "-d --name -np --workers --exclude --allow-unlabelled --align",
    "convert fcd2023": "-d --name -np --workers --exclude --allow-unlabelled --align",
    "convert ich2020": "-d --name -np --workers --exclude --allow-unlabelled --align",
    "convert instance2022": "-d --name -np --workers --exclude --allow-unlabelled --align",
    "convert patterns": "-d --name -np --workers --exclude --allow-unlabelled --align --image --mask --label",
    "convert merge": "-d --name -np --workers --ct-window",
    "add-prompts": "-d -o --masks --out-of-fold --oracle --organ --name -np --workers",
    "plan": "--preset --set -tr -c -p --name --overwrite",
    "calibrate": "--false-positives --iou-threshold --organs --folds --reference --checkpoint -o --dry-run -np",
    "evaluate": "-o --output --overwrite --iou-threshold --sizes --labels --ignore-label "
    "--images --folds --predicted-only --no-confidences -np --workers",
    "study": "-o --minutes --steps --trainers --plans --configuration --folds --seeds --ablations --robustness "
    "--external --disable_tta --device --run --dry-run --labels --calibrate --false-positives",
    "export": "-o --output --overwrite -f --fold --checkpoint --int8 --images --references --cases",
    "compare": "--names -o --output --overwrite",
    "segment": "-o --output --list --keep-names --overwrite --labels --image --layout --series --masks --organ "
    "--oracle -c --configuration -f --folds -chk --checkpoint -device --device --disable_tta --uncalibrated",
    "lesions": "-o --output --overwrite --labels --no-confidences -np --workers",
    "perturb": "-o --output --kinds --seed --sigma --motion-mm --boxes --box-side --window "
    "--prompt-channel -np --workers",
}
SETTINGS = {
    "num_epochs": 1000,
    "iterations_per_epoch": 250,
    "val_iterations_per_epoch": 50,
    "batch_size": None,
    "optimizer": "muon",
    "learning_rate": 0.001,
    "final_learning_rate": 1e-06,
    "halving_epochs": [],
    "warmup_fraction": 0.05,
    "adam_beta2": 0.95,
    "weight_decay": 0.01,
    "muon_factor": 8.0,
    "muon_weight_decay": 0.1,
    "oversample_foreground": 0.33,
    "batch_dice": True,
    "augmentation": "nnunet",
    "elastic_probability": 0.5,
    "auxiliary_weight": 1.0,
    "lesion_weight": None,
    "recomputed_stages": None,
    "widths": [64, 128, 320, 512],
    "depths": [1, 2, 3, 3],
    "detail_widths": [16, 32],
    "prompt": "auto",
    "prompt_labels": None,
    "global_mixer": "mamba",
    "mamba_norm": True,
    "channel_attention": True,
    "window_attention": True,
    "boundary_filter": True,
    "class_weight_power": 0.25,
    "boundary_weight": 0.5,
    "backbone": "facebook/sam2.1-hiera-tiny",
    "slice_upscaling": 1,
    "slice_stride": None,
    "decoder_widths": [16, 32, 48, 96, 128],
    "adapters": True,
    "adapter_width": 32,
    "scan_order": "corner-axis-centre",
    "prior_synthesis": True,
    "anchors": 8,
    "memory_reach": 2,
    "memory_decoder": True,
    "focal_gamma": 2.0,
}


@pytest.mark.parametrize("path", IMPORT_PATHS)
def test_an_import_path_resolves_to_its_definition(path):
    module, name = f"nnunetv2_mamba.{path}".split(":")
    value = pkgutil.resolve_name(f"{module}:{name}")
    assert "lits" in value if name == "LAYOUTS" else callable(value) and value.__module__.startswith(module)


def test_every_import_in_the_current_docs_resolves():
    text = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    imports = re.findall(r"^from (nnunetv2_mamba[\w.]*) import (.+)", text, re.MULTILINE)
    assert len(imports) > 5
    for module, names in imports:
        for name in names.split(", "):
            pkgutil.resolve_name(f"{module}:{name}")


@pytest.mark.parametrize("base", TRAINERS)
def test_nnunet_finds_every_trainer(base):
    for variant in VARIANTS[base].split():
        assert find_trainer(f"{base}_{variant}").__name__ == f"{base}_{variant}"
    for count in EPOCH_COUNTS:
        trainer = find_trainer(f"{base}_{count}epoch{'s' * (count > 1)}")
        assert issubclass(trainer, find_trainer(base)) and trainer.fixed_settings == {"num_epochs": count}


def test_nnunet_finds_the_control_trainer():
    assert recursive_find_trainer_class_by_name("UNetControlTrainer").__name__ == "UNetControlTrainer"


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_has_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"-[\w-]+", capsys.readouterr().out))


def test_every_setting_is_accepted_from_the_plans_and_from_fixed_settings():
    base = find_trainer(TRAINERS[0])
    subclass = type("UserTrainer", (base,), {"fixed_settings": SETTINGS})
    for trainer, values in ((base, SETTINGS), (subclass, {"num_epochs": 3})):
        settings = trainer.resolve_settings({"configurations": {"2d": {"mamba": values}}}, "2d")
        assert settings.model_dump(mode="json", include=set(SETTINGS)) == SETTINGS


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_valid_settings(name):
    preset = load_preset(name)
    settings = find_trainer(preset.trainer).resolve_settings({"configurations": {"2d": {"mamba": preset.mamba}}}, "2d")
    assert preset.description and settings.model_dump(mode="json", include=set(preset.mamba)) == preset.mamba


def test_the_optimisers_stored_keys_are_kept():
    path = STORED_DIRECTORY / "interrupted_format_1" / TRAINERS[0] / "fold_0" / "checkpoint_latest.pth"
    stored = torch.load(path, weights_only=False)["optimizer_state"]["param_groups"][0]
    keys = {key for key in stored if key.startswith("muon_")}
    assert keys and keys <= build_optimizer(build_prompt_mamba(), Settings()).state_dict()["param_groups"][0].keys()


def test_a_version_1_summary_opens_with_all_its_fields():
    path = ROOT / "tests" / "evaluation" / "summary_version_1.json"
    stored = json.loads(path.read_text())
    summary = load_summary(path)
    assert all(hasattr(summary, field) for field in stored)
    for name, label in stored["labels"].items():
        assert summary.labels[name].means["dice"].mean == label["means"]["dice"]["mean"]


def test_importing_the_networks_loads_no_optional_back_end():
    program = "import sys, nnunetv2_mamba.networks; print({'transformers', 'numba', 'triton'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
