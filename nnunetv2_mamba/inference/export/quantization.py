"""Quantises an exported model's matrix products to 8 bits.

Quantisation is dynamic: the graph computes each activation's scale from the patch at hand. It needs no calibration
scans, so the file holds nothing derived from them.
"""

import math
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

# Of the matrix weights, largest matrices first. The rest are narrow: they would save few bytes, and include the
# output layer and the projections that set the scan's step size.
QUANTIZED_FRACTION = 0.98


def quantize_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Quantise a result of `convert_network`. Convolutions, norms, attention scores and the scan stay in float32."""
    source = onnx.ModelProto()
    source.CopyFrom(model)
    add_pre_process_metadata(source)  # `convert_network` has folded the weights
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        quantize_dynamic(
            source,
            path,
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=_select_nodes(source.graph),
            per_channel=True,
            reduce_range=True,  # with all 8 bits, sums saturate on x86 processors without VNNI
            weight_type=QuantType.QInt8,
        )
        quantized = ir.load(path)
    quantized.graph.sort()  # the quantiser's order ignores the values that a Scan's body reads from outside
    return ir.to_proto(quantized)


def _select_nodes(graph: onnx.GraphProto) -> list[str]:
    weight_sizes = {weight.name: math.prod(weight.dims) for weight in graph.initializer if len(weight.dims) == 2}
    products = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in weight_sizes]
    sizes = {node.name: weight_sizes[node.input[1]] for node in products}
    selected, remaining_size = [], QUANTIZED_FRACTION * sum(sizes.values())
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if remaining_size > 0:
            selected.append(name)
            remaining_size -= sizes[name]
    return selected
