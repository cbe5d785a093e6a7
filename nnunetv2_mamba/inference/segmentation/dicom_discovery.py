"""Finds the studies in a PACS's export: nested directories and zip files, with any other files among them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnunetv2_mamba.inference.segmentation.inputs import InputCase, Source
from nnunetv2_mamba.inference.segmentation.model import Channel
from nnunetv2_mamba.inference.segmentation.series_selection import SeriesSelector, choose_series
from nnunetv2_mamba.io.dicom_series import DicomSlice, Series, group_slices, read_slice_header, remove_localizers
from nnunetv2_mamba.utils.errors import InputError


@dataclass
class DicomFinder:
    """Chooses series for a model, and records which --series IDs occur.

    Attributes:
        channels: The model's channels.
        selectors: The values of --series.
        show_descriptions: Whether errors may quote each SeriesDescription.
    """

    channels: Sequence[Channel]
    selectors: Sequence[SeriesSelector]
    show_descriptions: bool
    _matched_selectors: set[SeriesSelector] = field(default_factory=set)

    def find_cases(self, paths: Iterable[Path], required_path: Path | None = None) -> list[InputCase]:
        """Make one case per study, and a failed one per directory with damaged files.

        Args:
            paths: Any files.
            required_path: If given, only the series that contains this file is used.
        """
        headers: list[DicomSlice] = []
        failures: dict[Path, InputCase] = {}
        for path in paths:
            try:
                headers += filter(None, [read_slice_header(path)])
            except (InputError, OSError) as error:
                failures.setdefault(path.parent, InputCase(path.name, path, [path], error))
        studies = defaultdict(list)
        for series in group_slices(headers):
            if required_path is None or any(header.path == required_path for header in series):
                studies[series[0].patient_id, series[0].study_uid].append(remove_localizers(series))
        cases = []
        for study in studies.values():
            try:
                case = self._make_case(self._choose_channels(study))
            except InputError as error:
                case = self._make_case(study[:1])
                case.error = error
            if any(header.path.parent in failures for series in study for header in series):
                case.notes.append("A file beside this study's cannot be read, so a series may lack its end slices.")
            cases.append(case)
        return cases + list(failures.values())

    def read_channel(self, path: Path, paths: Iterable[Path], channel: Channel) -> Source:
        """Find the series in a directory that a pattern names. If there is only one, it is used as in `convert`."""
        all_series = [*map(remove_localizers, group_slices([*filter(None, map(read_slice_header, paths))]))]
        if not all_series:
            raise InputError(f"{path}: contains no DICOM images")
        if (patient_count := len({series[0].patient_id for series in all_series})) > 1:
            raise InputError(f"{path}: contains DICOM series of {patient_count} patients; expected one per directory")
        return all_series[0] if len(all_series) == 1 and not self.selectors else self._choose(all_series, channel)

    def check_ids_exist(self) -> None:
        """Reject a --series ID that no study had, since a typing error would otherwise select another series."""
        for selector in self.selectors:
            if selector.is_id and selector not in self._matched_selectors:
                raise InputError(f"--series: the input has no {selector.value}")

    def _choose_channels(self, study: Sequence[Series]) -> list[Series]:
        chosen = [self._choose(study, channel) for channel in self.channels]
        if repeated := [c.name for c, series in zip(self.channels, chosen, strict=True) if chosen.count(series) > 1]:
            raise InputError(
                f"the channels {', '.join(repeated)} would read the same series; select each with --series "
                "CHANNEL=SERIES"
            )
        return chosen

    def _choose(self, study: Sequence[Series], channel: Channel) -> Series:
        self._matched_selectors.update(s for s in self.selectors if s.is_id and any(map(s.matches, study)))
        return choose_series(study, channel, self.selectors, self.show_descriptions)

    @staticmethod
    def _make_case(sources: Sequence[Series]) -> InputCase:
        directory = sources[0][0].path.parent
        return InputCase(directory.name, directory, sources)
