"""Runs and inspects ONNX models without the package's own wrappers."""

import json

import onnxruntime
import torch


def run_model(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {value.name: tensor.numpy() for value, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feeds)[0])


def list_nodes(graph):
    """Including those in loop bodies."""
    bodies = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return [*graph.node, *(node for body in bodies for node in list_nodes(body))]


def read_metadata(model):
    return {entry.key: json.loads(entry.value) for entry in model.metadata_props}


def assert_standard_operators(model):
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 20)]
    assert not model.functions and {node.domain for node in list_nodes(model.graph)} == {""}
