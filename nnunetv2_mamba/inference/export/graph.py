"""Converts a network to an ONNX graph of standard operators, for one patch of a fixed size."""

import sys
import warnings
from collections.abc import Sequence

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from nnunetv2_mamba.inference.export.translations import TRANSLATIONS
from nnunetv2_mamba.networks.base import SegmentationNetwork
from nnunetv2_mamba.utils.errors import InputError

INPUT_NAME, OUTPUT_NAME = "image", "logits"
OPSET_VERSION = 20
MAX_WEIGHT_BYTES = 2 * 10**9  # a protocol buffer holds 2 GiB
# Folding these gives each weight the layout in which it is used, as quantisation requires. Folding other operators
# could store tensors of the patch's size, such as position embeddings. A runtime computes those when it loads the file.
FOLDED_OPERATORS = frozenset({"Cast", "Concat", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"})


class _LogitsModule(nn.Module):
    """`segment` instead of `forward`, whose assertion of finite input has no ONNX operator."""

    def __init__(self, network: SegmentationNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return self.network.segment(image)[0]


def convert_network(network: SegmentationNetwork, patch_size: Sequence[int]) -> onnx.ModelProto:
    """Convert a network to ONNX.

    Args:
        network: In float32, on the CPU. It is put in evaluation mode.
        patch_size: The spatial shape of the input.

    Returns:
        A model from "image" (1, channels, *patch_size) to "logits" (1, classes, *patch_size), without metadata.

    Raises:
        InputError: If the weights exceed `MAX_WEIGHT_BYTES`.
    """
    if (weight_bytes := sum(weight.nbytes for weight in network.parameters())) > MAX_WEIGHT_BYTES:
        raise InputError(
            f"The weights take {weight_bytes / 1e6:.0f} MB, and an ONNX file holds {MAX_WEIGHT_BYTES / 1e6:.0f} MB."
        )
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _LogitsModule(network).eval(),
            (torch.zeros(1, network.input_channels, *patch_size),),
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            opset_version=OPSET_VERSION,
            custom_translation_table=TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    _simplify_graph(program.model)
    _remove_debug_information(program.model)
    return ir.to_proto(program.model)


def _simplify_graph(model: ir.Model) -> None:
    optimizer.inline(model)
    passes.ShapeInferencePass(data_prop=False)(model)  # with known types, folding removes each CastLike
    optimizer.fold_constants(
        model, output_size_limit=sys.maxsize, should_fold=lambda node: node.op_type in FOLDED_OPERATORS
    )
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.NameFixPass(),
    )(model)


def _remove_debug_information(model: ir.Model) -> None:
    """The exporter attaches stack traces, which contain local paths."""
    passes.ClearMetadataAndDocStringPass()(model)
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    for value in values + [output for node in model.graph.all_nodes() for output in node.outputs]:
        value.metadata_props.clear()
