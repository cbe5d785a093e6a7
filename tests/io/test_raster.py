import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from nnunetv2.imageio.tif_reader_writer import Tiff3DIO
from numpy.testing import assert_array_equal
from PIL import Image

from nnunetv2_mamba.io.images import read_channels, read_header, read_image, read_labels, write_image
from nnunetv2_mamba.utils.errors import InputError
from tests.io.samples import LABELS

PLANE = LABELS[0]
VOC_PALETTE = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)


def make_palette_image(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(np.array(palette, np.uint8).tobytes())
    return image


def make_colour_image(colours):
    return Image.fromarray(np.array(colours, np.uint8)[PLANE])


@pytest.mark.parametrize("extension", [".png", ".tif", ".bmp"])
@pytest.mark.parametrize(
    "image", [Image.fromarray(PLANE), make_colour_image(VOC_PALETTE + 5), make_palette_image(PLANE, VOC_PALETTE)]
)
def test_channels_match_nnunet(tmp_path, extension, image):
    image.save(path := tmp_path / f"a_0000{extension}")
    expected, _ = NaturalImage2DIO().read_images([str(path)])
    assert read_header(path).num_channels == len(expected) and read_header(path).spacing == (1, 1)
    assert_array_equal([sitk.GetArrayFromImage(channel) for channel in read_channels(path)], expected[:, 0])


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (make_palette_image(PLANE, VOC_PALETTE), PLANE),
        (make_palette_image(2 - PLANE, [[9] * 3, [7] * 3, [0] * 3]), np.array([0, 7, 9])[PLANE]),
        (make_palette_image(PLANE // 2, [[255, 0, 0], [0, 0, 0]]), 255 * (PLANE < 2)),
        (Image.fromarray(PLANE > 0), PLANE > 0),
        (Image.fromarray(PLANE.astype(np.uint16) * 300), PLANE.astype(int) * 300),
        (Image.fromarray(PLANE).convert("RGBA"), PLANE),
        (make_colour_image([[0, 0, 0], [0, 255, 0], [0, 255, 0]]), 255 * (PLANE > 0)),
        (make_colour_image([[255, 255, 255, 0], [255, 0, 0, 99], [255, 0, 0, 255]]), 255 * (PLANE > 0)),
        (make_colour_image([[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 255]]), 255 * (PLANE > 0)),
    ],
)
def test_png_masks(tmp_path, image, expected):
    image.save(tmp_path / "a.png")
    assert_array_equal(sitk.GetArrayFromImage(read_labels(tmp_path / "a.png")), expected)


def test_several_colours_are_not_merged(tmp_path):
    make_colour_image(VOC_PALETTE).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"a\.png.*#008000, #800000"):
        read_labels(tmp_path / "a.png")
    with pytest.raises(InputError, match="3 channels"):
        read_image(tmp_path / "a.png")


def test_tiff_stack_has_nnunets_spacing_file(tmp_path):
    tifffile.imwrite(tmp_path / "a_0000.tif", LABELS)
    (tmp_path / "a.json").write_text('{"spacing": [5, 0.5, 0.25]}')
    image = read_image(tmp_path / "a_0000.tif")
    assert image.GetSpacing() == (0.25, 0.5, 5)
    write_image(image, tmp_path / "b_0000.tif")
    voxels, properties = Tiff3DIO().read_images([str(tmp_path / "b_0000.tif")])
    assert properties["spacing"] == [5, 0.5, 0.25]
    assert_array_equal(voxels[0], LABELS)


def test_png_is_written_without_loss_or_not_at_all(tmp_path):
    write_image(sitk.GetImageFromArray(PLANE * 300.0), tmp_path / "a.png")
    assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "a.png")), PLANE * 300.0)
    with pytest.raises(InputError, match=r"b\.png.*cannot store"):
        write_image(sitk.GetImageFromArray(PLANE - 0.5), tmp_path / "b.png")
