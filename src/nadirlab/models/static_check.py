"""Detects what a CUDA graph cannot replay: host synchronization, dynamic shapes, and state kept on the host."""

import inspect
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DYNAMIC_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
INDEX_OPERATORS = ("aten::index", "aten::index_put", "aten::index_put_")
TORCH_DIRECTORY = str(Path(torch.__file__).parent)


class OperatorTrace(TorchDispatchMode):
    """Records what a graph makes constant: each operator, with its tensors' shapes and its Python scalars."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, Any, list[Any]]] = []  # caller, operator, arguments and results
        self.violations: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        caller = _describe_caller()
        values = [x.shape if torch.is_tensor(x) else repr(x) for x in tree_leaves([args, kwargs, result])]
        self.calls.append((caller, func, values))
        if reason := _describe_violation(func, args, result):
            self.violations.append(f"{caller} {reason}")
        return result


def find_static_violation(model: nn.Module, run_step: Callable[[], Any]) -> str | None:
    """Why a graph could not replay `run_step`, which is called three times; None if it could."""
    run_step()  # fills caches, which need not be static
    host_state = _get_host_state(model)
    with OperatorTrace() as first:
        run_step()
    with OperatorTrace() as second:
        run_step()
    # A replay runs no Python, so a step must not change attributes or draw from the host's generators.
    changed = [key[0] for key, value in _get_host_state(model).items() if host_state.get(key, value) != value]
    violations = first.violations + [f"{name} changes on the host at every step" for name in changed]
    callers = [call[0] for call, other in zip(first.calls, second.calls) if call != other]
    violations += [f"{caller} runs differently at each step" for caller in callers]
    return violations[0] if violations else None


def find_external_components(model: nn.Module) -> list[Any]:
    """The modules and the box loss that come from neither nadirlab nor torch.nn."""
    components = [*model.modules(), getattr(model, "box_loss", model)]
    components = [
        getattr(component, "func", component) for component in components
    ]  # a loss function is bound to its config's keys
    return [
        component
        for component in components
        if not getattr(component, "__module__", "").startswith(("nadirlab.", "torch.nn."))
    ]


def _describe_violation(operator: Any, args: Any, result: Any) -> str | None:
    name = operator._schema.name
    if name in INDEX_OPERATORS:
        has_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        return "indexes with a boolean mask" if has_mask else None
    if DYNAMIC_TAGS.intersection(operator.tags):
        return f"calls {name}, which reads a result on the host"
    if name in ("aten::prod", "aten::cumprod") and args[0].requires_grad:  # under a trace, it takes another path
        return f"calls {name}, whose backward pass reads a result on the host"
    if name == "torchvision::deform_conv2d":
        return f"calls {name}, which launches its kernels on the default stream"
    if name == "aten::lift_fresh" and (result.ndim or result.is_cuda):
        return "builds a tensor from Python data"
    if name in ("aten::_to_copy", "aten::copy_") and len({x.device for x in (*args, result) if torch.is_tensor(x)}) > 1:
        return "copies between the host and the device"
    return None


def _describe_caller() -> str:
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_code.co_filename.startswith((TORCH_DIRECTORY, __file__)):
        frame = frame.f_back
    return f"{frame.f_code.co_qualname} ({Path(frame.f_code.co_filename).name}, line {frame.f_lineno})"


def _get_host_state(model: nn.Module) -> dict[tuple[str, int], Any]:
    """(Variable name, index of its module) → value. The index distinguishes instances of one class."""
    numpy_state: Any = np.random.get_state()
    state: dict[tuple[str, int], Any] = {
        ("the state of Python's random", 0): random.getstate(),
        ("the state of numpy.random", 0): (numpy_state[1].tobytes(), *numpy_state[2:]),
        ("the state of torch's CPU generator", 0): torch.get_rng_state().numpy().tobytes(),
    }
    for index, component in enumerate(find_external_components(model)):
        python_module = getattr(component, "__module__", "")
        attributes = vars(type(component)) | getattr(component, "__dict__", {}) | getattr(component, "_buffers", {})
        scopes = {python_module: vars(sys.modules.get(python_module, object)), type(component).__name__: attributes}
        for scope, variables in scopes.items():
            for name, value in variables.items():
                if isinstance(value, Tensor | int | float):
                    state[f"{scope}.{name}", index] = id(value) if torch.is_tensor(value) else repr(value)
    return state
