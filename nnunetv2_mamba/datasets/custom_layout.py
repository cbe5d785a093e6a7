"""Builds a layout from the user's own patterns and label values."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from nnunetv2_mamba.datasets.layouts import MAX_LABEL_COUNT, Layout, Mask
from nnunetv2_mamba.io.labels import parse_mask_value
from nnunetv2_mamba.io.png_slices import find_palette_indices, list_png_slices
from nnunetv2_mamba.utils.errors import InputError


def make_custom_layout(
    channels: Sequence[tuple[str, str]], mask_pattern: str, labels: Sequence[tuple[str, Sequence[str]]] = ()
) -> Layout:
    """Describe a dataset that has no named layout.

    Args:
        channels: Each channel's name and pattern. Names can repeat, as "CT" does for two contrast phases.
        mask_pattern: The pattern of the masks.
        labels: Each label's name and its mask values, as integers or colours in text form. Labels are numbered from
            1 in this order; the values of "background" are discarded. The default is "lesion" for 1 and 255.

    Returns:
        The layout, with the alignment "exact".
    """
    has_default_labels, labels = not labels, labels or [("lesion", ("1", "255"))]
    names = [name for name, _ in labels if name != "background"]
    if "ignore" in names[:-1]:
        raise InputError("nnU-Net needs the label `ignore` to be the last one")
    numbers = {name: number for number, name in enumerate(names, 1)}
    if not 0 < len(names) == len(numbers) <= MAX_LABEL_COUNT:
        raise InputError(f"expected 1 to {MAX_LABEL_COUNT} labels with distinct names, not {names}")
    pairs = [(parse_mask_value(text), numbers.get(name, 0)) for name, texts in labels for text in texts]
    values = dict(pairs)
    if len(values) < len(pairs) or values.get(0):
        raise InputError(f"give each mask value to one label, and 0 only to the background: {dict(labels)}")
    patterns: dict[str, str] = {}
    for index, (name, pattern) in enumerate(channels):
        patterns[f"{name}_{index}" if name in patterns else name] = pattern
    return Layout("Custom", patterns, numbers, Mask(mask_pattern, values), has_default_labels=has_default_labels)


def apply_palette_labels(layout: Layout, mask_paths: Iterable[Path]) -> Layout:
    """Replace the default labels by those that palette PNG masks define.

    Args:
        layout: Any layout.
        mask_paths: The masks: files, or directories of slices.

    Returns:
        A layout with one label `label_<index>` per palette index in use, or `layout` if its labels were named or
        cover those indices.
    """
    if not layout.has_default_labels:
        return layout
    indices = sorted(find_palette_indices(png for path in mask_paths for png in list_png_slices(path)))
    if set(indices) <= {1} or indices == [255]:
        return layout
    inferred = make_custom_layout([], layout.mask.pattern, [(f"label_{index}", [str(index)]) for index in indices])
    return replace(layout, labels=inferred.labels, mask=inferred.mask)
