"""What report.html and the terminal show."""

import base64
import io
import re
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from pytest import approx

from nnunetv2_mamba.evaluation.evaluate import evaluate
from nnunetv2_mamba.evaluation.organs import is_organ
from nnunetv2_mamba.evaluation.overlay import PREDICTION_COLOUR, REFERENCE_COLOUR, SCALE_BAR_COLOUR, draw_overlay
from nnunetv2_mamba.evaluation.settings import LesionRules
from nnunetv2_mamba.evaluation.summary import load_summary
from nnunetv2_mamba.utils.errors import InputError
from tests.evaluation.helpers import CUBE, FAR_CUBE, make_box_mask, make_image, read_csv, run_command, save_images


def read_text(html):
    return " ".join(re.sub("<[^>]*>", " ", html).replace("&nbsp;", " ").replace("&gt;", ">").split())


def read_page(directory):
    return (directory / "report.html").read_text(encoding="utf-8")


def decode_png(content):
    return np.array(Image.open(io.BytesIO(content)))


def read_figures(html):
    """The pixels of each overlay, by caption."""
    matches = re.findall('<figure><img src="data:image/png;base64,([^"]+)[^>]*>(.*?)</figure>', html, re.DOTALL)
    return {read_text(caption): decode_png(base64.b64decode(data)) for data, caption in matches}


def find_colour(pixels, colour):
    return (pixels == colour).all(-1)


def write_report(directory, references, predictions, **options):
    inputs = [save_images(directory / name, cases) for name, cases in [("true", references), ("new", predictions)]]
    evaluate(*inputs, directory / "out", workers=1, **options)
    return read_page(directory / "out")


def test_overlays_show_the_scan_and_the_page_is_self_contained(directories, tmp_path):
    save_images(tmp_path / "raw/imagesTr", {f"{case}_0000": make_box_mask(CUBE, value=200) for case in "abc"})
    evaluate(*directories, tmp_path / "out", workers=1)
    page = read_page(tmp_path / "out")
    assert not re.search('(src|href)="(?!data:)', page)
    figures = read_figures(page)
    assert list(figures) == [
        "a , slice 3 of 12 Highest Dice: 1.000",
        "b , slice 3 of 12 Dice 0: empty prediction",
        "b , slice 4 of 12 Lesion 1, 0.096 cm³, no overlap",
        "b , slice 9 of 12 Lesion 2, 0.012 cm³, no overlap",
    ]
    for pixels in figures.values():
        assert find_colour(pixels, REFERENCE_COLOUR).any() and find_colour(pixels, SCALE_BAR_COLOUR).any()
    assert find_colour(next(iter(figures.values())), 255)[105, 52]  # the scan's bright cube


def test_a_scan_on_another_grid_is_omitted_with_a_note(directories, tmp_path):
    scans = save_images(tmp_path / "scans", {f"{case}_0000": make_box_mask(shape=(5, 5, 5)) for case in "abc"})
    summary = evaluate(*directories, tmp_path / "out", images=scans, workers=1)
    assert "a_0000.nii.gz is on a different grid" in summary.notes[0]
    assert len(read_figures(read_page(tmp_path / "out"))) == 4


@pytest.mark.parametrize(("orientation", "slice_number"), [("LPS", 10), ("RAI", 3), ("IPL", 3)])
def test_false_positives_are_shown_with_the_files_slice_number(tmp_path, orientation, slice_number):
    masks = [make_box_mask(CUBE), make_box_mask(CUBE, (9, 13, 17))]
    page = write_report(tmp_path, *({"a": sitk.DICOMOrient(make_image(mask), orientation)} for mask in masks))
    [(caption, pixels)] = read_figures(page.partition("<h3>False positives</h3>")[2]).items()
    assert caption == f"a , slice {slice_number} of 12 Lesion 2, 0.0015 cm³, no overlap"
    assert find_colour(pixels, PREDICTION_COLOUR).any() and not find_colour(pixels, REFERENCE_COLOUR).any()


def test_a_close_up_points_at_the_lesion_and_not_at_its_hollow_centre(tmp_path):
    arch = make_box_mask(np.s_[1, 2:15, 5], np.s_[1:11, 2, 5], np.s_[1:11, 14, 5])
    figures = read_figures(write_report(tmp_path, {"a": arch}, {"a": make_box_mask()}))
    [pixels] = (pixels for caption, pixels in figures.items() if "Lesion 1" in caption)
    tick_row = np.flatnonzero(find_colour(pixels[:, 0], (255, 0, 200)))[1]
    assert find_colour(pixels[tick_row], REFERENCE_COLOUR).any()


def test_cases_with_dice_0_are_not_ranked(tmp_path):
    empty, cube = make_box_mask(), make_box_mask(CUBE)
    page = write_report(
        tmp_path, {"a": cube, "b": cube, "c": empty}, {"a": empty, "b": make_box_mask(FAR_CUBE), "c": cube}
    )
    captions = [caption.partition(" of 12 ")[2] for caption in read_figures(page)]
    assert captions[:3] == ["Dice 0: empty reference", "Dice 0: no overlap", "Dice 0: empty prediction"]


def test_the_empty_mask_penalty_is_marked(directories, tmp_path, capsys):
    assert run_command("evaluate", *directories, "-o", tmp_path / "out", "-np", 1) == 0
    diagonal, text = np.linalg.norm([36, 16, 10]), read_text(read_page(tmp_path / "out"))
    assert f"{diagonal / 2:.1f}* [0.000, {diagonal:.1f}] penalty in 1 of 2 others: 0.000" in text
    assert f"{diagonal:.1f}* penalty" in text
    assert "for 1 of 2 cases. Without those it is 0.000" in capsys.readouterr().out
    assert [row["hd95_is_penalty"] for row in read_csv(tmp_path / "out/cases.csv")] == ["False", "True", "False"]


def test_detection_thresholds_are_side_by_side(tmp_path):
    reference = make_box_mask(*(np.s_[2, row, :10] for row in (1, 3, 5, 7)))
    prediction = make_box_mask(*(np.s_[2, row, :length] for row, length in [(1, 1), (3, 2), (5, 4), (7, 6)]))
    text = read_text(write_report(tmp_path, {"a": reference}, {"a": prediction}, rules=LesionRules(0.3)))
    assert "Label any overlap IoU > 0.1 IoU > 0.5 IoU > 0.3" in text
    assert "Detected 4 of 4 3 of 4 1 of 4 2 of 4 False positives 0 1 3 2" in text
    assert "under 5 cm³ 4 1.000 0.750 0.250 0.500" in text


def test_an_organ_has_no_lesion_scores_unless_requested(tmp_path, capsys):
    references = save_images(tmp_path / "true", {"a": make_box_mask(CUBE)})
    predictions = save_images(tmp_path / "new", {"a": make_box_mask(CUBE, FAR_CUBE)})
    command = ["evaluate", references, predictions, "-o", tmp_path / "out", "--overwrite", "--labels", "liver=1"]
    assert run_command(*command) == 0
    page = read_page(tmp_path / "out")
    assert "Lesion F1" not in page and "False positives" not in page and len(read_figures(page)) == 1
    assert capsys.readouterr().out.splitlines()[1].split()[4:] == ["-"] * 5
    assert load_summary(tmp_path / "out").organs == ["liver"]
    assert run_command(*command, "--organs") == 0
    assert "Lesion F1 0.667" in read_text(read_page(tmp_path / "out"))
    with pytest.raises(InputError, match="--organs names spleen, but the labels are 1"):
        evaluate(references, predictions, organs=["spleen"])


@pytest.mark.parametrize(
    ("label", "volumes_cm3", "expected"),
    [
        ("liver", [0, 1500], True),
        ("LeftKidney", [140], True),
        ("Anterior", [1.7], True),
        ("1", [1200, 1800], True),
        ("Leber", [1200, 1800], True),
        ("liver_tumor", [900], False),
        ("kidney cyst", [3], False),
        ("whole", [60], False),
        ("glioma", [300], False),
        ("2", [900, 4], False),
    ],
)
def test_organs_are_inferred_from_names_and_volumes(label, volumes_cm3, expected):
    assert is_organ(label, [SimpleNamespace(reference_cm3=volume) for volume in volumes_cm3]) == expected


def test_overlay_shows_the_largest_slice_in_true_proportions():
    reference, prediction = make_box_mask(np.s_[5, 2:6, 2:6], (1, 1, 1)), make_box_mask(np.s_[5, 10:14, 14:18])
    pixels = decode_png(draw_overlay(None, reference, prediction, (3, 1, 0.4)))
    assert pixels.shape == (420, 210, 3)
    for colour, centre in [(REFERENCE_COLOUR, (4 / 16, 4 / 20)), (PREDICTION_COLOUR, (12 / 16, 16 / 20))]:
        assert np.argwhere(find_colour(pixels, colour)).mean(0) / (420, 210) == approx(centre, abs=0.01)


@pytest.mark.parametrize(("column_mm", "bar_mm"), [(0.5, 10), (0.7, 20), (2, 50)])
def test_scale_bar_length(column_mm, bar_mm):
    mask = make_box_mask((1, 1), shape=(40, 100))
    pixels = decode_png(draw_overlay(None, mask, mask, (1, column_mm), scale_unit="mm"))
    bar_pixels = find_colour(pixels, SCALE_BAR_COLOUR).sum(axis=1).max()
    assert bar_pixels / pixels.shape[1] * 100 * column_mm == approx(bar_mm, rel=0.01)


@pytest.mark.parametrize("index", [0, 1001, 1999])
def test_one_pixel_of_a_large_image_is_visible(index):
    mask = make_box_mask((index, index), shape=(2000, 2000))
    assert find_colour(decode_png(draw_overlay(None, mask, 0 * mask)), REFERENCE_COLOUR).any()
