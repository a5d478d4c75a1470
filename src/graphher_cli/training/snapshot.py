"""An algorithm's whole state, and every RNG's, as plain data and arrays."""

import contextlib
import copy
import math
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.save_util import recursive_getattr


def get_rng_state() -> dict[str, Any]:
    """The states of the global random generators of Python, NumPy and torch."""
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state(), "cuda": cuda}


def set_rng_state(state: dict[str, Any]) -> None:
    """Restores what `get_rng_state` gave."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


@contextlib.contextmanager
def rng_kept() -> Iterator[None]:
    """Undoes the block's draws from the global generators, so that it cannot change what is trained."""
    state = get_rng_state()
    try:
        yield
    finally:
        set_rng_state(state)


def recorded_numbers(model: Any) -> dict[str, float]:
    """The numbers that the model's logger holds. Text and figures, which a callback may record, are left out."""
    numbers = {}
    for name, value in model.logger.name_to_value.items():
        if not isinstance(value, str):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                numbers[name] = float(value)
    return numbers


def require_finite(model: Any) -> None:
    """Raises `FloatingPointError` if the model's weights, or its recorded losses, are NaN or infinite."""
    if not all(torch.isfinite(weights).all() for weights in model.policy.parameters()):
        raise FloatingPointError("the weights have become NaN; lower algo.learning_rate or the rewards")
    # Gradient clipping and Adam can both turn an overflow into a step of zero, which leaves the weights finite.
    for name, value in recorded_numbers(model).items():
        if name.endswith("loss") and not math.isfinite(value):
            raise FloatingPointError(f"{name} has become {value}; lower algo.learning_rate or the rewards")


def _recent_episodes(model: Any) -> list[dict[str, Any]]:
    """An env may have an `info["episode"]` of its own, in another form than that of SB3's Monitor."""
    return [one for one in model.ep_info_buffer or () if isinstance(one, dict) and one.keys() >= set("rlt")]


def get_model_state(model: Any) -> dict[str, Any]:
    """All of the model that a checkpoint holds. It shares the model's memory, so write or copy it at once."""
    buffer = getattr(model, "replay_buffer", None)
    variables = {name: recursive_getattr(model, name) for name in model._get_torch_save_params()[1]}
    return {
        "parameters": model.get_parameters(),
        "variables": {name: value.detach() for name, value in variables.items() if value is not None},
        "attributes": {name: getattr(model, name) for name in model.resumable_attributes},
        "learner_pipeline": model.learner_pipeline.get_state(),
        "buffer": None if buffer is None else buffer.get_state(),
        "noise": [get_numeric_state(one) for one in _each_noise(model.action_noise)],
        # SB3's windows of recent episodes, which callbacks read.
        "recent_episodes": [{key: np.asarray(one[key]).item() for key in "rlt"} for one in _recent_episodes(model)],
        "recent_successes": [bool(np.all(flag)) for flag in model.ep_success_buffer or ()],
        "unlogged": recorded_numbers(model),
        "rng": get_rng_state(),
    }


def set_model_state(model: Any, state: dict[str, Any]) -> None:
    """Restores what `get_model_state` gave, into a model that was built from the same settings.

    The buffer's arrays are taken out of `state` as they are copied, so that they are never held twice. The
    action noise is left to the caller, since `start_learning` resets it.
    """
    model.set_parameters(state["parameters"], device=model.device)
    for name, value in state["variables"].items():
        recursive_getattr(model, name).data.copy_(value)
    for name, value in state["attributes"].items():
        setattr(model, name, value)
    model.learner_pipeline.set_state(state["learner_pipeline"])
    if state["buffer"] is not None:
        model.replay_buffer.set_state(state["buffer"], consume=True)
    model.ep_info_buffer = deque(state["recent_episodes"], model._stats_window_size)
    model.ep_success_buffer = deque(state["recent_successes"], model._stats_window_size)
    model.logger.name_to_value.update(state["unlogged"])
    set_rng_state(state["rng"])


def _each_noise(noise: ActionNoise | None) -> list[ActionNoise]:
    if isinstance(noise, VectorizedActionNoise):
        return noise.noises
    return [] if noise is None else [noise]


def _is_numeric(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_numeric, value))
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float) or isinstance(value, np.number)


def get_numeric_state(owner: object) -> dict[str, Any]:
    """A copy of the attributes of a user's object that hold numbers, arrays or a NumPy generator."""
    return {
        name: value.bit_generator.state if isinstance(value, np.random.Generator) else copy.deepcopy(value)
        for name, value in vars(owner).items()
        if _is_numeric(value) or isinstance(value, np.random.Generator)
    }


def set_numeric_state(owner: object, state: dict[str, Any]) -> None:
    """Restores what `get_numeric_state` gave."""
    for name, value in state.items():
        if isinstance(generator := getattr(owner, name, None), np.random.Generator):
            generator.bit_generator.state = value
        elif not isinstance(value, dict):  # That is the state of a generator which the object has not made yet.
            setattr(owner, name, value)


def set_noise_state(noise: ActionNoise | None, state: list[dict[str, Any]]) -> None:
    """Restores the entry "noise" of `get_model_state`."""
    for one, attributes in zip(_each_noise(noise), state, strict=True):
        set_numeric_state(one, attributes)
