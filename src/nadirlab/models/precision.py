"""The reduced precision that a device supports. Training and prediction both default to it."""

import torch


def choose_default_precision(device: torch.device) -> str:
    """bfloat16 wherever the hardware has it, since it cannot overflow. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    return "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"
