import pytest

from tests.evaluation.helpers import CUBE, FAR_CUBE, LABELS, make_box_mask, save_images, save_json


@pytest.fixture
def directories(tmp_path):
    """References and predictions. Case a is perfect, b has an empty prediction, and c is empty in both."""
    save_json(tmp_path / "raw/dataset.json", {"labels": LABELS})
    return (
        save_images(
            tmp_path / "raw/labelsTr",
            {"a": make_box_mask(CUBE), "b": make_box_mask(CUBE, FAR_CUBE), "c": make_box_mask()},
        ),
        save_images(tmp_path / "predicted", {"a": make_box_mask(CUBE), "b": make_box_mask(), "c": make_box_mask()}),
    )
