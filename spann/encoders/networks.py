"""Run a backbone in ONNX Runtime. The graph is built here, so a model needs only its weights."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from ..errors import UnsupportedError
from .backbone import Backbone, Weights

_FUSED_OPS = ("BiasGelu", "DynamicQuantizeMatMul", "MultiHeadAttention", "SkipLayerNormalization")
_BUCKET_COUNT, _MAX_DISTANCE = 32, 128  # of the relative positions in MPNet

onnxruntime.disable_telemetry_events()  # in case it was imported before SPANN


def _open_session(model: bytes | Path, external_weights: Weights) -> Any:
    """Open a single-threaded inference session.

    Callers provide the threads: one batch per core is fastest, and a pool is not fork-safe.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, external_weights.values()))
    if external_weights:
        options.add_external_initializers(list(external_weights), values)
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # its exceptions have no common base class
        raise UnsupportedError(f"ONNX Runtime cannot load the model: {error}") from None


class _GraphBuilder:
    """Builds an ONNX graph. Each `add_` method returns the name of the tensor that it adds."""

    def __init__(self, backbone: Backbone, quantize: bool) -> None:
        self._backbone, self._quantize = backbone, quantize
        self._nodes: list[Any] = []
        self._initializers: list[Any] = []
        self._external_weights: Weights = {}

    def add_node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node for the operator `op`. Each input is a tensor's name, or a constant."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        domain = "com.microsoft" if op in _FUSED_OPS else ""
        output = f"node{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, names, [output], domain=domain, **attributes))
        return output

    def _add_constant(self, values: Any) -> str:
        name, array = f"constant{len(self._initializers)}", np.ascontiguousarray(values)
        if array.size <= 4096:
            self._initializers.append(numpy_helper.from_array(array, name))
            return name
        # Large tensors are external data, since a serialized graph is limited to 2 GB.
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        stub = TensorProto(name=name, dims=array.shape, data_type=dtype)
        stub.data_location = TensorProto.EXTERNAL
        stub.external_data.add(key="location", value=name)
        self._initializers.append(stub)
        self._external_weights[name] = array
        return name

    def get_parameters(self, module: str) -> tuple[np.ndarray, np.ndarray]:
        return self._backbone.weights[f"{module}.weight"], self._backbone.weights[f"{module}.bias"]

    def _add_matmul(self, hidden: str, weight: np.ndarray) -> str:
        if not self._quantize:
            return self.add_node("MatMul", hidden, weight.T)
        # Quantize to 7 bits, since the AVX2 byte multiply-add saturates with 8.
        scales = np.abs(weight).max(axis=1).clip(1e-12) / 63
        quantized = np.rint(weight.T / scales).astype(np.int8)
        return self.add_node("DynamicQuantizeMatMul", hidden, quantized, scales)

    def add_layer_norm(self, hidden: str, module: str) -> str:
        inputs = hidden, *self.get_parameters(module)
        return self.add_node("LayerNormalization", *inputs, epsilon=self._backbone.epsilon)

    def add_attention(self, hidden: str, layer: str, *masks: str) -> tuple[str, np.ndarray]:
        """Return the output without its final bias, and that bias, for the caller to fuse."""
        (weight, bias), heads = self.get_parameters(f"{layer}.qkv"), self._backbone.heads
        qkv = (self._add_matmul(hidden, projection) for projection in np.split(weight, 3))
        attended = self.add_node("MultiHeadAttention", *qkv, bias, *masks, num_heads=heads)
        weight, bias = self.get_parameters(f"{layer}.out")
        return self._add_matmul(attended, weight), bias

    def add_feed_forward(self, hidden: str, layer: str) -> tuple[str, np.ndarray]:
        """Return the output without its final bias, and that bias, for the caller to fuse."""
        (up, up_bias), (down, bias) = map(self.get_parameters, (f"{layer}.up", f"{layer}.down"))
        activations = self.add_node("BiasGelu", self._add_matmul(hidden, up), up_bias)
        return self._add_matmul(activations, down), bias

    def add_residual_norm(self, hidden: str, output: str, bias: np.ndarray, module: str) -> str:
        """Add LayerNorm(hidden + output + bias), with the parameters of `module`."""
        inputs = output, hidden, *self.get_parameters(module), bias
        return self.add_node("SkipLayerNormalization", *inputs, epsilon=self._backbone.epsilon)

    def build_session(self, input_types: dict[str, int], output: str) -> Any:
        inputs = [helper.make_tensor_value_info(*item, None) for item in input_types.items()]
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self._nodes, "encoder", inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        return _open_session(model.SerializeToString(), self._external_weights)


class TextNetwork:
    """Maps padded token ids to the last hidden state of each token."""

    has_mask = True

    def __init__(self, backbone: Backbone, quantize: bool) -> None:
        graph, weights = _GraphBuilder(backbone, quantize), backbone.weights
        self._word_embeddings, self._position_embeddings = weights["words"], weights["positions"]
        self._relative_bias = weights.get("relative_bias")
        inputs = {"tokens": TensorProto.FLOAT, "lengths": TensorProto.INT32}
        inputs |= {} if self._relative_bias is None else {"bias": TensorProto.FLOAT}
        hidden = graph.add_layer_norm("tokens", "norm")
        for layer in map("layers.{}".format, range(backbone.depth)):
            output, bias = graph.add_attention(hidden, layer, *list(inputs)[1:])
            hidden = graph.add_residual_norm(hidden, output, bias, f"{layer}.norm1")
            output, bias = graph.add_feed_forward(hidden, layer)
            hidden = graph.add_residual_norm(hidden, output, bias, f"{layer}.norm2")
        self._session = graph.build_session(inputs, hidden)

    def __call__(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        tokens = self._word_embeddings[ids] + self._position_embeddings[: ids.shape[1]]
        inputs = {"tokens": tokens, "lengths": mask.sum(1, np.int32)}
        if self._relative_bias is not None:
            inputs["bias"] = self._relative_bias.T[None].take(_bucket_offsets(ids.shape[1]), axis=2)
        return self._session.run(None, inputs)[0]


def _bucket_offsets(length: int) -> np.ndarray:
    """Return MPNet's relative position bucket for each (query, key) pair of `length` tokens.

    Each direction has half of the buckets: one per short distance, and logarithmic ones beyond.
    """
    offsets = np.arange(length) - np.arange(length)[:, None]
    half, max_exact, distance = _BUCKET_COUNT // 2, _BUCKET_COUNT // 4, np.abs(offsets)
    scaled = np.log2(distance.clip(max_exact) / max_exact) / np.log2(_MAX_DISTANCE / max_exact)
    log_buckets = (max_exact + (scaled * (half - max_exact)).astype(np.int64)).clip(max=half - 1)
    return np.where(distance < max_exact, distance, log_buckets) + half * (offsets > 0)


class ExportedNetwork:
    """Like `TextNetwork`, but runs the ONNX file that is published with the model.

    Attributes:
        has_mask: Whether the graph takes an attention mask. Without one, it cannot be padded.
        outputs: The names of the graph's outputs.
    """

    def __init__(self, path: Path) -> None:
        self._session = _open_session(path, {})
        self._inputs = [node.name for node in self._session.get_inputs()]
        if not {*self._inputs} <= {"input_ids", "attention_mask", "token_type_ids"}:
            raise UnsupportedError(f"{path} is not a text encoder: its inputs are {self._inputs}")
        self.has_mask = "attention_mask" in self._inputs
        self.outputs: list[str] = [node.name for node in self._session.get_outputs()]
        self._path, self._output, self._rank = path, self.outputs[0], 3

    def select_output(self, name: str, is_pooled: bool) -> None:
        """Return the output `name` from now on. If `is_pooled`, it has one vector per text."""
        self._output, self._rank = name, 2 if is_pooled else 3

    def __call__(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        feed = {"input_ids": ids, "attention_mask": mask.astype("i8"), "token_type_ids": 0 * ids}
        (output,) = self._session.run([self._output], {name: feed[name] for name in self._inputs})
        if output.ndim != self._rank:
            raise UnsupportedError(
                f"pooling: expected {self._rank} axes in the output {self._output!r} of "
                f"{self._path}, received shape {output.shape}; its outputs are {self.outputs}"
            )
        return output


class ImageNetwork:
    """Maps one image of shape (3, size, size) to the last hidden states, as (1, tokens, dim)."""

    def __init__(self, backbone: Backbone, size: int, quantize: bool) -> None:
        graph, weights = _GraphBuilder(backbone, quantize), backbone.weights
        add_node, (filters, bias) = graph.add_node, graph.get_parameters("patches")
        self.dim, patch_size = len(bias), filters.shape[-1]
        trained_side, side = round((len(weights["positions"]) - 1) ** 0.5), size // patch_size
        grid = weights["positions"][1:].T.reshape(1, self.dim, trained_side, trained_side)
        positions = add_node("Resize", grid, "", "", [1, self.dim, side, side], mode="cubic")
        patches = add_node("Conv", "image", filters, bias, strides=[patch_size] * 2)
        patches = add_node("Reshape", add_node("Add", patches, positions), [1, self.dim, -1])
        cls = (weights["cls_token"] + weights["positions"][0])[None]
        hidden = add_node("Concat", cls, add_node("Transpose", patches, perm=[0, 2, 1]), axis=1)
        for layer in map("layers.{}".format, range(backbone.depth)):
            for block, norm in ((graph.add_attention, "norm1"), (graph.add_feed_forward, "norm2")):
                output, bias = block(graph.add_layer_norm(hidden, f"{layer}.{norm}"), layer)
                hidden = add_node("Add", hidden, add_node("Add", output, bias))
        hidden = graph.add_layer_norm(hidden, "norm")
        self._session = graph.build_session({"image": TensorProto.FLOAT}, hidden)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return self._session.run(None, {"image": image[None]})[0]
