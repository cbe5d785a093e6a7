import numpy as np
import pytest

from nnunetv2_mamba.planning.intensities import ChannelExpectation, find_intensity_problem, get_channel_expectations
from tests.workspace import read_voxels

LIVER_CT = ChannelExpectation("CT", "CTNormalization", (-11, 160), is_hounsfield=True)
FLAIR = ChannelExpectation("FLAIR", "ZScoreNormalization", (20, 230), is_hounsfield=False)


def make_scan(fractions_by_mean, noise):
    random = np.random.default_rng(0)
    means = random.choice(list(fractions_by_mean), (20, 40, 40), p=list(fractions_by_mean.values()))
    return means + random.normal(0, noise, means.shape)


ENHANCED = make_scan({-1000: 0.55, -100: 0.17, 45: 0.15, 110: 0.1, 400: 0.025, 1100: 0.005}, 15)
UNENHANCED = make_scan({-1000: 0.55, -100: 0.17, 45: 0.25, 400: 0.025, 1100: 0.005}, 15)
MRI = np.abs(make_scan({0: 0.6, 120: 0.05, 350: 0.2, 480: 0.14, 1100: 0.01}, 25))
PADDING = np.arange(40) < 8  # the corners outside the scanner's circular field of view
VALID_CT = {
    "enhanced": ENHANCED,
    "unenhanced": UNENHANCED,
    "padded": np.where(PADDING, -3024, ENHANCED),
    "metal": np.where(ENHANCED > 1120, 30_000, ENHANCED),
    "cropped inside the body": make_scan({-100: 0.05, 55: 0.35, 110: 0.6}, 15),
    "abdominal window": ENHANCED.clip(-160, 240),
    "liver window": ENHANCED.clip(0, 200),
    "narrow window": UNENHANCED.clip(20, 80),
    "clipped below only": UNENHANCED.clip(0),
}
INVALID_CT = {
    "missing intercept": (ENHANCED + 1024).clip(0),
    "missing intercept, padded": np.where(PADDING, -2000, ENHANCED + 1024),
    "intercept applied twice": ENHANCED - 1024,
    "standardised": (ENHANCED - ENHANCED.mean()) / ENHANCED.std(),
    "8-bit window": (ENHANCED.clip(-160, 240) + 160) * 255 / 400,
    "mask": (ENHANCED > 80).astype(float),
    "blank": np.zeros_like(ENHANCED),
    "MRI": MRI,
}


@pytest.mark.parametrize("name", [*VALID_CT, *INVALID_CT])
def test_a_ct_model_accepts_exactly_the_scans_in_hounsfield_units(name):
    assert (find_intensity_problem((VALID_CT | INVALID_CT)[name], LIVER_CT) is None) == (name in VALID_CT)


def test_an_mri_model_accepts_any_scale_but_no_ct():
    for scan in (MRI, MRI * 40, (MRI - MRI.mean()) / MRI.std()):
        assert find_intensity_problem(scan, FLAIR) is None
    assert "Is it a CT" in find_intensity_problem(ENHANCED, FLAIR)
    assert (
        find_intensity_problem(ENHANCED, ChannelExpectation("arterial", "ZScoreNormalization", (20, 200), False))
        is None
    )


def test_the_check_can_be_disabled(monkeypatch):
    monkeypatch.setenv("nnUNet_mamba_check_intensities", "false")
    assert find_intensity_problem(MRI, LIVER_CT) is None


@pytest.mark.parametrize(
    ("minimum", "recorded", "expected"),
    [(-40, {}, True), (0.2, {}, None), (-40, {"mamba_hounsfield_channels": []}, False)],
)
def test_the_recorded_units_take_precedence_over_the_fingerprint(minimum, recorded, expected):
    foreground = {"0": {"min": minimum, "percentile_00_5": 1, "percentile_99_5": 30}}
    plans = {"foreground_intensity_properties_per_channel": foreground} | recorded
    assert get_channel_expectations(plans, ["CTNormalization"], ["CT"])[0].is_hounsfield == expected


@pytest.mark.parametrize("number", [501, 502, 503, 504, 505])
def test_real_scans_pass_only_their_own_modalitys_check(real_data, number):
    paths = sorted(real_data.glob(f"Dataset{number}_*/imagesTr/*.nii.gz"))[:12]
    assert paths
    for scan in map(read_voxels, paths):
        assert (find_intensity_problem(scan, LIVER_CT) is None) == (number == 501)
        assert (find_intensity_problem(scan, FLAIR) is None) == (number != 501)
