"""Chooses between the CPU and a GPU."""

from collections.abc import Callable

import torch

from graphher_cli.errors import UsageError, brief

# Below this many multiply-adds in one update, launching GPU kernels is taken to cost more than the arithmetic.
# The figure is an estimate, and is about DDPG's with three layers of 256 at a batch size of 512.
GPU_WORTHY = 450e6


def require_device(device: str) -> None:
    """Refuses a GPU that cannot compute."""
    if device not in ("auto", "cpu") and (fault := _fault(device)):
        raise UsageError(f"device={device} is not available ({fault}). Use device=cpu.")


def choose_device(device: str, multiply_adds: Callable[[], float]) -> str:
    """Settles `auto`. `multiply_adds` counts an update's arithmetic, and is called only if there is a GPU."""
    if device != "auto":
        return device
    return "cuda" if torch.cuda.is_available() and multiply_adds() >= GPU_WORTHY and not _fault("cuda") else "cpu"


def _fault(device: str) -> str | None:
    """Why a small operation fails on the device, if it does. A GPU can be listed and yet lack a fitting driver."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the second.
        return brief(error)
    return None
