"""What both trainers share: the saved network description, the fold's guards, and checkpoints."""

import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from batchgenerators.utilities.file_and_folder_operations import load_json
from filelock import BaseFileLock
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import distributed, nn
from torch.utils.hooks import RemovableHandle

from nnunetv2_mamba.inference.prediction_plans import attach_scan_reader
from nnunetv2_mamba.io.dataset_json import PromptsJson
from nnunetv2_mamba.io.model_directory import FoldRecord
from nnunetv2_mamba.networks.base import FORMAT_VERSION
from nnunetv2_mamba.planning.saved_plans import ARCHITECTURE_KEY, PROMPT_KEY, get_architecture
from nnunetv2_mamba.planning.settings import Settings
from nnunetv2_mamba.training import folds, splits
from nnunetv2_mamba.training.accelerated_trainer import AcceleratedTrainer
from nnunetv2_mamba.training.nnunet_compat import write_checkpoint
from nnunetv2_mamba.training.pretrained import register_input_adaptation
from nnunetv2_mamba.training.scan_properties import check_preprocessed_spacing, describe_training_scans
from nnunetv2_mamba.utils.errors import InputError

CHECKPOINT_INTERVAL_SECONDS = 300
INITIAL_FOREGROUND_LOGIT = -3.0  # Adam would take thousands of steps to learn that foreground is rare


class MambaTrainer(AcceleratedTrainer):
    """The base class of both trainers. A subclass sets `network_class` and implements `get_network_arguments`."""

    network_class: ClassVar[type[nn.Module]]
    output_folder_base: str
    save_every: int
    _architecture: dict[str, Any] | None = None
    _split: tuple[list[str], list[str]] | None = None
    _fold_lock: BaseFileLock | None = None
    _pretrained_hooks: Sequence[RemovableHandle] = ()
    _last_checkpoint_time: float

    @classmethod
    def get_network_arguments(
        cls,
        settings: Settings,
        configuration: ConfigurationManager,
        dataset_json: dict[str, Any],
        num_input_channels: int,
    ) -> dict[str, Any]:
        """Resolve the constructor arguments of `network_class` that nnU-Net does not pass itself.

        Args:
            settings: The resolved "mamba" settings.
            configuration: The configuration, with the U-Net that nnU-Net planned.
            dataset_json: The content of dataset.json.
            num_input_channels: Including the previous stage's labels in a cascade.

        Returns:
            Keyword arguments that JSON can store.
        """
        raise NotImplementedError

    # The network

    def initialize(self) -> None:
        self._describe_network()
        super().initialize()
        with torch.no_grad():
            self.unwrapped_network.decoder.seg_layers[0].bias[self.scheme.foreground] = INITIAL_FOREGROUND_LOGIT
        self._pretrained_hooks = register_input_adaptation(self.unwrapped_network, self.print_to_log_file)

    def _describe_network(self) -> None:
        """Add the network's class and arguments to the plans, which are saved with the model."""
        if self._architecture is None:
            channel_names = self.dataset_json["channel_names"]
            names = [channel_names[index] for index in sorted(channel_names, key=int)]
            if self.is_cascaded:
                names += [f"label {label} of the previous stage" for label in self.label_manager.foreground_labels]
            inputs = self.configuration_manager, self.dataset_json, len(names)
            arguments = self.get_network_arguments(self.settings, *inputs)
            if later := self._find_later_settings(arguments):  # other arguments can depend on these
                arguments = self.get_network_arguments(self.settings.model_copy(update=later), *inputs)
                arguments = {key: value for key, value in arguments.items() if key not in later}
            self._architecture = {
                "network_class_name": f"nnunetv2_mamba.networks.{self.network_class.__name__}",
                "arch_kwargs": arguments | {"channel_names": names, "format_version": FORMAT_VERSION},
                "_kw_requires_import": [],
            }
        self._set_configuration_value(ARCHITECTURE_KEY, self._architecture)

    def _read_saved_architecture(self) -> dict[str, Any] | None:
        path = Path(self.output_folder_base, "plans.json")
        if not path.exists():
            return None
        return get_architecture(PlansManager(str(path)).get_configuration(self.configuration_name).configuration)

    def _find_later_settings(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were added after this fold's model was stored, with the values that model has.

        Those are the constructor's defaults. An explicit setting that differs is left out, and is then reported.
        """
        saved = self._read_saved_architecture()
        if saved is None or not folds.has_other_folds(Path(self.output_folder)):
            return {}
        parameters = inspect.signature(self.network_class).parameters
        explicit = self.settings.select_non_null(*self.settings.model_fields_set)
        return {
            key: parameters[key].default
            for key in arguments.keys() - saved["arch_kwargs"].keys()
            if key not in explicit or arguments[key] == parameters[key].default
        }

    @staticmethod
    def build_network_architecture(
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        """Build the network that the saved plans describe.

        This is the only call that a predictor makes to a trainer, and only a predictor disables deep supervision.
        Validation keeps nnU-Net's reader, which preprocessed its cases.
        """
        if not enable_deep_supervision:
            attach_scan_reader(plans_manager, configuration_manager)
        architecture = get_architecture(configuration_manager.configuration)
        return get_network_from_plans(
            architecture["network_class_name"],
            architecture["arch_kwargs"],
            architecture["_kw_requires_import"],
            num_input_channels,
            num_output_channels,
            deep_supervision=enable_deep_supervision,
        )

    def plot_network_architecture(self) -> None:
        """Do nothing: hiddenlayer cannot trace the selective scan."""

    def load_starting_weights(self) -> None:
        """Load weights that a new network starts from. Called when training starts, never by --val or prediction."""

    def _remove_pretrained_hooks(self) -> None:
        for handle in self._pretrained_hooks:
            handle.remove()

    # The fold

    def do_split(self) -> tuple[list[str], list[str]]:
        """Read the split once, so that editing splits_final.json during training cannot change the validation."""
        if self._split is None:
            if self.fold != "all":
                directory = Path(self.preprocessed_dataset_folder)
                self._run_on_rank_zero(
                    lambda: splits.prepare_splits_file(directory, self._get_image_channel(), self.fold)
                )
            self._split = super().do_split()
        return list(self._split[0]), list(self._split[1])

    def _get_image_channel(self) -> int:
        return int(self.dataset_json.get("prompt_channel") == 0)

    def _run_on_rank_zero(self, action: Callable[[], None]) -> None:
        """Run `action` on global rank 0, and raise its InputError on every rank, so that none waits forever."""
        errors: list[InputError | None] = [None]
        if not self.is_ddp or distributed.get_rank() == 0:
            try:
                action()
            except InputError as error:
                errors[0] = error
        if self.is_ddp:
            distributed.broadcast_object_list(errors)
        if errors[0]:
            raise errors[0]

    def _lock_fold(self) -> None:
        self._fold_lock = folds.lock_fold(Path(self.output_folder))

    @contextmanager
    def _hold_fold_lock(self) -> Iterator[None]:
        self._run_on_rank_zero(self._lock_fold)
        try:
            yield
        finally:
            if self._fold_lock:
                self._fold_lock.release(force=True)

    def _make_fold_record(self) -> FoldRecord:
        """All ranks must call this, because the first `do_split` is a collective operation."""
        training_cases, validation_cases = self.do_split()
        values = folds.select_model_values(self.plans_manager.plans, self.configuration_name, self.dataset_json)
        return FoldRecord(training_cases=training_cases, validation_cases=validation_cases, plans=values)

    def _check_existing_fold(self, record: FoldRecord) -> None:
        fold_directory = Path(self.output_folder)
        if folds.find_checkpoints(fold_directory):
            folds.check_existing_fold(fold_directory, self.configuration_name, record)
        directory = Path(self.preprocessed_dataset_folder)
        check_preprocessed_spacing(self.plans_manager, self.configuration_manager, directory, self.do_split()[0])

    def _start_fold(self, record: FoldRecord) -> None:
        fold_directory, directory = Path(self.output_folder), Path(self.preprocessed_dataset_folder)
        has_checkpoints = bool(folds.find_checkpoints(fold_directory))
        if has_checkpoints and self.current_epoch == 0:
            raise InputError(
                f"{fold_directory} already contains checkpoints. Pass --c to resume, or --val to validate. "
                "To train from the start, move or delete that directory."
            )
        self._check_existing_fold(record)
        if has_checkpoints:
            return
        training_cases, validation_cases = self.do_split()
        if self.fold != "all":
            splits.check_split_is_disjoint(directory, self._get_image_channel(), training_cases, validation_cases)
        plans = self.plans_manager.plans
        plans[PROMPT_KEY] = {key: value for key, value in self.dataset_json.items() if key in PromptsJson.model_fields}
        plans |= describe_training_scans(
            self.plans_manager, self.configuration_manager, self.dataset_json["file_ending"], directory, training_cases
        )
        fingerprint = load_json(directory.parent / "dataset_fingerprint.json")
        shared_files = {"dataset.json": self.dataset_json, "dataset_fingerprint.json": fingerprint, "plans.json": plans}
        folds.register_new_fold(fold_directory, self.configuration_name, record, shared_files)

    # The run

    def run_training(self) -> None:
        with self._hold_fold_lock():
            super().run_training()

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        with self._hold_fold_lock():
            super().perform_actual_validation(save_probabilities)

    def on_train_start(self) -> None:
        self._last_checkpoint_time = time.monotonic()
        if not self.was_initialized:
            self.initialize()
        self._remove_pretrained_hooks()
        self.load_starting_weights()
        record = self._make_fold_record()
        self._run_on_rank_zero(lambda: self._start_fold(record))
        # nnU-Net now rewrites the shared files, in place and without a lock. Redirect its copies to the fold.
        model_directory, self.output_folder_base = self.output_folder_base, self.output_folder
        try:
            super().on_train_start()
        finally:
            self.output_folder_base = model_directory
        self.print_to_log_file(f"Settings: {self.settings}", add_timestamp=False)

    def on_epoch_end(self) -> None:
        """Have nnU-Net also write checkpoint_latest by elapsed time. It does so after it has logged the epoch."""
        save_every = self.save_every
        if time.monotonic() - self._last_checkpoint_time >= CHECKPOINT_INTERVAL_SECONDS:
            self.save_every, self._last_checkpoint_time = 1, time.monotonic()
        try:
            super().on_epoch_end()
        finally:
            self.save_every = save_every

    def save_checkpoint(self, filename: str) -> None:
        self._remove_pretrained_hooks()
        if not torch.stack([weight.isfinite().all() for weight in self.network.parameters()]).all():
            raise FloatingPointError(f"The weights are not finite, so {filename} was not written.")
        if self.disable_checkpointing or (self.is_ddp and distributed.get_rank() != 0):
            return super().save_checkpoint(filename)
        try:
            write_checkpoint(super().save_checkpoint, filename)
        except (OSError, RuntimeError) as error:  # torch.save reports a failed write as a RuntimeError
            raise OSError(
                f"Could not write {filename} ({error}). The earlier checkpoints are intact. "
                "If the disk is full, free some space and pass --c."
            ) from error

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        """For --c and --val: rebuild the saved network, whatever the defaults are now, and verify the fold."""
        self._run_on_rank_zero(self._lock_fold)
        if not self.was_initialized:
            self._architecture = self._read_saved_architecture()
        self._describe_network()
        record = self._make_fold_record()
        self._run_on_rank_zero(lambda: self._check_existing_fold(record))
        if not self.was_initialized:
            self.initialize()
        self._remove_pretrained_hooks()
        super().load_checkpoint(filename_or_checkpoint)
