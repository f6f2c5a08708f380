"""The exponential moving average of a detector's weights, which is what gets evaluated and saved."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from nadirlab.models.detector import Detector
from nadirlab.structures import Targets
from nadirlab.training.flat_parameters import FlatParameters, flatten_tensors, unflatten_tensors


class ModelEma:
    def __init__(self, detector: Detector, flat: FlatParameters) -> None:
        self.flat = flat
        self.detector = copy.deepcopy(detector).requires_grad_(False)
        self.buffer_names = [name for name, buffer in detector.named_buffers() if buffer.is_floating_point()]
        # Modules and attribute names, not tensors: a module may rebind its buffer.
        paths = [name.rpartition(".") for name in self.buffer_names]
        self.buffer_attributes = [(detector.get_submodule(path), name) for path, _, name in paths]
        # Restored for each validation, so that the saved state does not depend on the earlier validations.
        self.initial_counters = {
            name: buffer.clone() for name, buffer in detector.named_buffers() if name.endswith("num_batches_tracked")
        }
        self.weights, self.buffers = flat.weights.clone(), self._flatten_buffers()

    def update(self, weight: Tensor) -> None:
        """`weight` is 1 - decay."""
        self.weights.lerp_(self.flat.weights, weight)
        self.buffers.lerp_(self._flatten_buffers(), weight)

    def load_detector(self) -> Detector:
        """Copy the averages into `detector`."""
        parameters = list(map(self.detector.get_parameter, self.flat.names))
        buffers = list(map(self.detector.get_buffer, self.buffer_names))
        averages = unflatten_tensors(self.weights, parameters) + unflatten_tensors(self.buffers, buffers)
        torch._foreach_copy_([*parameters, *buffers], averages)
        for name, initial_value in self.initial_counters.items():
            self.detector.get_buffer(name).copy_(initial_value)
        return self.detector

    def _flatten_buffers(self) -> Tensor:
        buffers = [getattr(module, name).detach() for module, name in self.buffer_attributes]
        return flatten_tensors([self.flat.weights[:0], *buffers])


@torch.no_grad()
def update_bn_stats(detector: Detector, batches: Iterable[tuple[Tensor, Targets]]) -> None:
    """Replace the batch norms' statistics by their mean over `batches`.

    The running ones lag some 30 steps behind the weights, which is enough for a short run to detect nothing.
    """
    norms = [module for module in detector.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for count, batch in enumerate(batches, 1):
        for norm in norms:
            norm.momentum = 1 / count
        detector.train().loss(*batch)
