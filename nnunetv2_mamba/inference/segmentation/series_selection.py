"""Selects the series of a DICOM study that a model reads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnunetv2_mamba.inference.segmentation.inputs import hash_series_uid
from nnunetv2_mamba.inference.segmentation.model import Channel, find_channels_by_name, format_channels
from nnunetv2_mamba.io.dicom_series import Series
from nnunetv2_mamba.utils.errors import InputError

MAX_LISTED_SERIES = 40
_SERIES_ID = re.compile("series-[0-9a-f]{8}")
# The first match counts: "T2 FLAIR" is a FLAIR, "T1 FLAIR" is T1-weighted, and "DWI ADC" is an ADC map.
_MR_SEQUENCES = {
    name: re.compile(rf"(?<![a-z])({expression})", re.IGNORECASE)
    for name, expression in {
        "ADC": "[de]?adc|apparent",
        "DWI": "[se]?dwi|diff|trace",
        "SWI": "swi|swan",
        "T1": r"[se]?t1(?!\d)|mp.?rage",
        "FLAIR": "[a-z]?flair|t2flair|dark.?fluid|da-fl",
        "T2": r"[se]?t2(?!\d)",
        "PD": "pdw?(?![a-z])",
    }.items()
}
_LOCALIZER = re.compile("locali[sz]er|scout|topogram|survey|surview", re.IGNORECASE)
# SeriesDescription is free text that can name the patient, so messages repeat only these words of it.
_TECHNICAL_WORD = re.compile(
    r"(?<![^\W_])(t1|t2|flair|dwi|adc|swi|pd|mprage|tse|arterial|portal|venous|delayed|native|unenhanced|contrast"
    r"|pre|fs|abdomen|liver|chest|thorax|lung|bone|soft|head|brain|mip|mpr)w?(?![^\W_])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class SeriesSelector:
    """One value of --series: an ID, a SeriesNumber, or part of a SeriesDescription."""

    channel: Channel
    value: str  # case-folded

    @property
    def is_id(self) -> bool:
        return bool(_SERIES_ID.fullmatch(self.value))

    def matches(self, series: Series) -> bool:
        if self.is_id:
            return self.value == compute_series_id(series)
        if self.value.isdecimal():
            return series[0].series_number.isdecimal() and int(self.value) == int(series[0].series_number)
        return self.value in " ".join(series[0].description.split()).casefold()


def parse_selectors(texts: Sequence[str], channels: Sequence[Channel]) -> list[SeriesSelector]:
    """Parse the values of --series. "CHANNEL=" can be omitted if there is one channel."""
    selectors = []
    for text in texts:
        name, separator, value = text.partition("=")
        matches = find_channels_by_name(name, channels) if separator else channels
        value = " ".join((value if separator else text).split()).casefold()
        if len(matches) > 1 or not value:
            raise InputError(f"--series takes CHANNEL=SERIES, with one of the channels {format_channels(channels)}")
        selectors.append(SeriesSelector(matches[0], value))
    return selectors


def choose_series(
    study: Sequence[Series], channel: Channel, selectors: Sequence[SeriesSelector], show_descriptions: bool
) -> Series:
    """Choose a channel's series.

    Args:
        study: The series to choose from.
        channel: The model's channel.
        selectors: All values of --series. An ID applies only to the study that contains it, and takes precedence.
        show_descriptions: Whether an error may quote each SeriesDescription.

    Returns:
        The only volume that the selectors match or, without any, that has the channel's modality and MR sequence.

    Raises:
        InputError: If there is none or there are several; the message lists the candidates.
    """
    own = [selector for selector in selectors if selector.channel == channel]
    candidates = [series for series in study if any(s.is_id and s.matches(series) for s in own)]
    if not candidates:
        candidates = [series for series in study if not _find_exclusion(series)]
        if general := [selector for selector in own if not selector.is_id]:
            candidates = [series for series in candidates if any(selector.matches(series) for selector in general)]
        else:
            candidates = _filter_by_channel(candidates, channel)
        candidates = [series for series in candidates if not series[0].is_derived] or candidates
    if len(candidates) == 1:
        return candidates[0]
    listed = sorted(candidates or study, key=lambda series: series[0].series_number.zfill(12))
    lines = [f"\n    {describe_series(series, show_descriptions)}" for series in listed[:MAX_LISTED_SERIES]]
    if len(listed) > MAX_LISTED_SERIES:
        lines.append(f"\n    and {len(listed) - MAX_LISTED_SERIES} more")
    raise InputError(
        f"{len(candidates) or 'no'} series of this study match the channel {channel.name}. Select one with "
        f"--series {channel.index}=ID, or by its number or part of its description:{''.join(lines)}"
    )


def compute_series_id(series: Series) -> str:
    """Derive the ID by which --series selects one series of one study."""
    return f"series-{hash_series_uid(series)[:8]}"


def describe_series(series: Series, show_description: bool = False) -> str:
    """Describe a series in one line, which identifies no patient unless `show_description`."""
    first = series[0]
    number = first.series_number if re.fullmatch(r"\d{1,5}", first.series_number) else "unknown"
    modality = first.modality if re.fullmatch("[A-Z]{2,8}", first.modality) else "unknown modality"
    parts = [f"number {number}", modality, f"{first.size[0]} x {first.size[1]} x {len(series)}"]
    if first.axes is not None:
        parts.append(("sagittal", "coronal", "axial")[np.abs(np.cross(*first.axes)).argmax()])
    words = repr(first.description) if show_description else " ".join(_TECHNICAL_WORD.findall(first.description))
    parts += ["derived" if first.is_derived else "", words, _find_exclusion(series)]
    return f"{compute_series_id(series)}: {', '.join(filter(None, parts))}"


def _find_exclusion(series: Series) -> str:
    """The reason why a series is no candidate, or "". A faulty volume remains one, so that its fault is reported."""
    first = series[0]
    if first.is_localizer or _LOCALIZER.search(first.description):
        return "localiser"
    if not first.is_single_plane:
        return "colour or multi-frame (convert it first, for example with dcm2niix)"
    planes = [(h.position, h.axes) for h in series if h.position is not None and h.axes is not None]
    if len({tuple(position) for position, _ in planes}) < 2:
        return "not a volume"
    axes = np.array([axes for _, axes in planes])
    is_parallel = np.isclose(axes, np.median(axes, axis=0), atol=1e-2).all(axis=(1, 2))
    return "" if is_parallel.mean() >= 0.5 else "slices not parallel"


def _filter_by_channel(volumes: Sequence[Series], channel: Channel) -> list[Series]:
    sequence = _classify_sequence(channel.name)
    modality = "CT" if channel.is_ct else "MR" if sequence or channel.name.upper() in ("MR", "MRI") else None
    # Converters write OT, for "other", if they do not know the modality.
    volumes = [series for series in volumes if not modality or series[0].modality in (modality, "OT", "")]
    if modality != "MR" or not sequence:
        return volumes
    sequences = [_classify_sequence(series[0].description) for series in volumes]
    expected = sequence if sequence in sequences else None  # a series that is named as another sequence never matches
    return [series for series, actual in zip(volumes, sequences, strict=True) if actual == expected]


def _classify_sequence(text: str) -> str | None:
    return next((name for name, expression in _MR_SEQUENCES.items() if expression.search(text)), None)
