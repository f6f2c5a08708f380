"""int8 post-training quantization with NNCF. Box decoding stays in float: 256 levels are too few for coordinates."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np


def quantize_model(model: Any, calibration_images: Sequence[np.ndarray]) -> Any:
    """`model` is an ONNX or OpenVINO model. Each calibration image is uint8 (1, H, W, bands)."""
    logging.getLogger("torch.utils.cpp_extension").disabled = True  # importing NNCF logs a missing CUDA toolkit
    import nncf

    nncf.set_log_level(logging.ERROR)
    return nncf.quantize(
        model,
        nncf.Dataset(calibration_images, lambda pixels: {"pixels": pixels}),
        subset_size=len(calibration_images),
        preset=nncf.QuantizationPreset.MIXED,  # SiLU's outputs are asymmetric
        ignored_scope=nncf.Scope(names=_find_decoding_nodes(nncf.build_graph(model)), validate=False),
    )


def _find_decoding_nodes(graph: Any) -> list[str]:
    """The names of the nodes that are neither a convolution nor upstream of one."""
    network_names: set[str] = set()
    for node in reversed(graph.topological_sort()):
        is_convolution = "Conv" in node.node_type.removeprefix("Convert")
        if is_convolution or any(consumer.node_name in network_names for consumer in graph.get_next_nodes(node)):
            network_names.add(node.node_name)
    return [node.node_name for node in graph.get_all_nodes() if node.node_name not in network_names]
