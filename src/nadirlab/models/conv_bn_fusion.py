"""Conv-BN fusion for timm and torchvision networks, so that their costs compare with those of the YOLO families."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights


def fuse_batch_norms(network: nn.Module, example: Tensor) -> None:
    """Fuse, in place, each batch norm that is the only consumer of a plain convolution's output."""
    for conv, name in _find_fusable_pairs(network, example):
        norm = network.get_submodule(name)
        assert isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        # timm keeps the activation inside the norm.
        network.set_submodule(name, nn.Sequential(*norm.children()))


def _find_fusable_pairs(network: nn.Module, example: Tensor) -> list[tuple[nn.Conv2d, str]]:
    """Each (convolution, name of its norm), from the autograd graph of one forward pass."""
    conv_by_node: dict[Any, Any] = {}
    norm_name_by_node: dict[Any, str] = {}

    def record_conv(conv: nn.Module, inputs: Any, output: Tensor) -> None:
        conv_by_node[output.grad_fn] = conv

    def record_norm(name: str, norm: nn.Module, inputs: Any) -> None:
        norm_name_by_node[inputs[0].grad_fn] = name

    hooks = []
    for name, module in network.named_modules():
        if type(module) is nn.Conv2d:
            hooks.append(module.register_forward_hook(record_conv))
        elif isinstance(module, nn.BatchNorm2d):
            hooks.append(module.register_forward_pre_hook(partial(record_norm, name)))
    with torch.enable_grad():
        outputs = network(example.clone().requires_grad_())
    for hook in hooks:
        hook.remove()

    pending = [x.grad_fn for x in (outputs.values() if isinstance(outputs, dict) else outputs)]
    consumer_counts: Counter = Counter()
    while pending:
        node = pending.pop()
        consumer_counts[node] += 1
        if node is not None and consumer_counts[node] == 1:
            pending += [source for source, _ in node.next_functions]
    return [
        (conv_by_node[node], name)
        for node, name in norm_name_by_node.items()
        if node in conv_by_node and consumer_counts[node] == 1
    ]
