import pytest

from nnunetv2_mamba.losses.labels import LabelScheme
from nnunetv2_mamba.planning.geometry import compute_centermamba_geometry, compute_prompt_mamba_geometry
from nnunetv2_mamba.planning.settings import Settings, parse_settings
from nnunetv2_mamba.training.optimization import WarmupLRScheduler, build_optimizer
from nnunetv2_mamba.training.plans import find_trainer
from nnunetv2_mamba.utils.errors import InputError
from tests.tiny import build_prompt_mamba


def resolve_settings_for(trainer, **mamba):
    return find_trainer(trainer).resolve_settings({"configurations": {"any": {"mamba": mamba}}}, "any")


def compute_learning_rates(settings, *epochs):
    return [WarmupLRScheduler(None, settings).compute_learning_rate(epoch) for epoch in epochs]


def test_fixed_settings_override_the_plans_which_merge_along_inheritance():
    parent = {"mamba": {"num_epochs": 7, "learning_rate": 0.5, "anchors": 3}}
    plans = {"configurations": {"parent": parent, "child": {"inherits_from": "parent", "mamba": {"anchors": 4}}}}
    settings = find_trainer("PromptMambaTrainer_5epochs").resolve_settings(plans, "child")
    assert (settings.num_epochs, settings.learning_rate, settings.anchors) == (5, 0.5, 4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"epochs": 3}, "Unknown .*: epochs. Known: num_epochs"),
        ({"num_epochs": 0}, "num_epochs = 0"),
        ({"learning_rate": float("nan")}, "learning_rate = nan"),
        ({"scan_order": "snake"}, "scan_order = 'snake'.*'raster'"),
        ({"widths": [64, 128]}, r"widths = \[64, 128\]"),
    ],
)
def test_the_error_names_an_invalid_setting(values, message):
    with pytest.raises(InputError, match=message):
        parse_settings(values)


def test_the_papers_recipes():
    liver, brain = (
        resolve_settings_for("PromptMambaTrainer_paper", num_epochs=3),
        resolve_settings_for("CenterMambaSAMTrainer_paper"),
    )
    assert (liver.optimizer, liver.num_epochs, liver.batch_size) == ("adamw", 100, 8)
    assert compute_learning_rates(liver, 0, 50, 100) == pytest.approx([1e-4, 5.05e-5, 1e-6])
    assert (liver.lesion_weight, liver.mamba_norm, brain.lesion_weight) == (0, False, 0)
    assert (brain.optimizer, brain.num_epochs, brain.slice_stride) == ("adam", 200, 1)
    assert compute_learning_rates(brain, 0, 6.9, 7, 11, 12, 199) == pytest.approx(
        [1e-4, 1e-4, 5e-5, 5e-5, 2.5e-5, 2.5e-5]
    )


@pytest.mark.parametrize(
    ("trainer", "muon", "decoupled"),
    [
        ("PromptMambaTrainer", True, True),
        ("CenterMambaSAMTrainer", True, True),
        ("PromptMambaTrainer_paper", False, True),
        ("CenterMambaSAMTrainer_paper", False, False),
    ],
)
def test_muon_is_the_default_except_in_the_papers_recipes(trainer, muon, decoupled):
    group = build_optimizer(build_prompt_mamba(), resolve_settings_for(trainer)).param_groups[0]
    assert (any(group["muon_batches"]), group["decoupled_weight_decay"]) == (muon, decoupled)


def test_warmup_is_a_fraction_of_the_run():
    for epochs in (10, 1000):
        settings = Settings(num_epochs=epochs, learning_rate=1, warmup_fraction=0.1)
        assert compute_learning_rates(settings, 0.05 * epochs, 0.1 * epochs) == pytest.approx([0.5, 1], abs=0.01)
        assert 0 < compute_learning_rates(settings, 0)[0] < 0.01


def test_each_ablation_row_adds_one_component():
    rows = ["baseline", "plusPrompt", "plusMamba", "plusCSA", "plusSSA", "plusFilter"]
    settings = [dict(resolve_settings_for(f"PromptMambaTrainer_{row}")) for row in rows]
    changes = [[key for key in after if after[key] != settings[index][key]] for index, after in enumerate(settings[1:])]
    assert changes == [
        ["prompt"],
        ["global_mixer"],
        ["channel_attention"],
        ["window_attention"],
        ["boundary_filter"],
    ]
    assert settings[-1] == dict(resolve_settings_for("PromptMambaTrainer"))


def test_no_decay_on_the_scans_parameters_norms_or_biases():
    network = build_prompt_mamba()
    decayed = set(build_optimizer(network, Settings()).param_groups[0]["params"])
    block = network.stages[0][0]
    mixer = block.global_mixer
    assert {mixer.in_proj.weight, mixer.conv1d.weight} <= decayed
    assert not {mixer.A_log, mixer.A_b_log, mixer.D, mixer.dt_proj.bias, block.norm.weight} & decayed


@pytest.mark.parametrize(
    ("scheme", "setting", "expected"),
    [
        (LabelScheme(2), None, 0.5),
        (LabelScheme(1, has_regions=True), None, 0.5),
        (LabelScheme(3), None, 0),
        (LabelScheme(2), 0, 0),
        (LabelScheme(3), 2, 2),
    ],
)
def test_the_lesion_loss_is_the_default_for_a_single_foreground_label(scheme, setting, expected):
    assert parse_settings({"lesion_weight": setting}).resolve_lesion_weight(scheme.num_foreground_heads) == expected


def test_geometry_follows_thick_slices():
    strides = [[1, 1, 1], [1, 2, 2], [1, 2, 2], [2, 2, 2]]
    kernels = [[1, 3, 3], [1, 3, 3], [3, 3, 3], [3, 3, 3]]
    geometry = compute_prompt_mamba_geometry((8, 112, 96), (8, 1, 1), strides, kernels)
    assert geometry["strides"] == [*strides, [2, 2, 2], [1, 2, 2]]
    assert compute_prompt_mamba_geometry((8, 112, 96), (16, 1, 1), strides, kernels)["windows"][0] == [2, 8, 4]
    sliced = compute_centermamba_geometry((96, 128, 8), (1, 1, 8), [kernel[::-1] for kernel in kernels])
    assert (sliced["slice_axis"], sliced["first_3d_level"]) == (2, 2)


@pytest.mark.parametrize(
    ("spacing", "options", "slice_stride", "recomputed_stages"),
    [
        ((1, 1, 1), {}, 2, 0),
        ((1.2, 1, 1), {}, 2, 0),
        ((2.45, 1.42, 1.42), {}, 1, 2),
        ((1, 1, 1), {"slice_stride": 1}, 1, 2),
        ((1, 1, 1), {"slice_upscaling": 2}, 1, 4),
        ((1, 1), {"slice_stride": 4}, 1, 2),
    ],
)
def test_the_slice_stride_and_recomputation_follow_the_spacing(spacing, options, slice_stride, recomputed_stages):
    geometry = compute_centermamba_geometry([64] * len(spacing), spacing, [[3] * len(spacing)] * 4, **options)
    assert (geometry["slice_stride"], geometry["recomputed_stages"]) == (slice_stride, recomputed_stages)
