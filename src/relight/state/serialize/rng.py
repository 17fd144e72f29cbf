"""The states of random number generators: the global ones, and those that a loader keeps for itself."""

import random
import sys
from array import array
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import nn

from relight.state.serialize.tensors import bytes_to_tensor, tensor_to_bytes
from relight.torch_utils.variables import members_of

_MAX_DEPTH = 5
_MAX_MEMBERS = 64
# Accelerate's. The first makes its generator late and seeds it for each epoch; the second lists all open loaders.
_WITHOUT_LASTING_STATE = ("SeedableRandomSampler", "GradientState")


def is_generator(obj: object) -> bool:
    numpy_random = sys.modules.get("numpy.random")
    of_numpy = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    return issubclass(type(obj), (torch.Generator, random.Random, *of_numpy)) and type(obj) is not random.SystemRandom


def generator_state(generator: Any) -> Any:
    """Return a generator's state as plain values, which compare with == and need no tensor file."""
    if isinstance(generator, torch.Generator):
        return tensor_to_bytes(generator.get_state())
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return version, array("I", words).tobytes(), gauss
    if hasattr(type(generator), "bit_generator"):
        return _without_arrays(generator.bit_generator.state)
    return _without_arrays(generator.get_state(legacy=False))


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(bytes_to_tensor(state))
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(array("I", state[1])), state[2]))
    elif hasattr(type(generator), "bit_generator"):
        generator.bit_generator.state = _with_arrays(state)
    else:
        generator.set_state(_with_arrays(state))


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if hasattr(state, "dtype") else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    return sys.modules["numpy"].frombuffer(state[1], state[0]).copy() if isinstance(state, tuple) else state


def _host_generators() -> dict[str, Any]:
    found = {"python": random, "torch": torch.default_generator}
    return {**found, "numpy": sys.modules["numpy"].random} if "numpy" in sys.modules else found


def host_randomness() -> dict[str, Any]:
    return {name: generator_state(generator) for name, generator in _host_generators().items()}


def global_randomness() -> dict[str, Any]:
    states = host_randomness()
    if accelerator := torch.accelerator.current_accelerator():
        backend = torch.get_device_module(accelerator)
        if getattr(backend, "is_initialized", backend.is_available)():  # Asking would start an unused device.
            states["devices"] = [tensor_to_bytes(backend.get_rng_state(i)) for i in range(backend.device_count())]
    return states


def set_global_randomness(states: dict[str, Any]) -> None:
    for name, generator in _host_generators().items():
        if name in states:
            set_generator_state(generator, states[name])
    if "devices" in states and (accelerator := torch.accelerator.current_accelerator(check_available=True)):
        backend = torch.get_device_module(accelerator)
        getattr(backend, "init", lambda: None)()  # Or CUDA would apply a pending manual_seed afterwards.
        for index, state in enumerate(states["devices"][: backend.device_count()]):
            backend.set_rng_state(bytes_to_tensor(state), index)


def stateful_parts(loader: object) -> list[Any]:
    """Return the generators inside a loader, and its datasets and samplers that have a state dict.

    A checkpoint stores their states by position in this list, so the order of the search must not change.
    """
    return [part for _, part in _parts(loader, (), set())]


def named_generators(dataset: object) -> dict[str, Any]:
    """Return the generators that a dataset may draw from, by their names in a message: its own, and the global ones."""
    own = {
        ".".join(["dataset", *map(str, path)]): part for path, part in _parts(dataset, (), set()) if is_generator(part)
    }
    found = own | {"torch's global generator": torch.default_generator, "Python's random": vars(random)["_inst"]}
    numpy_random = sys.modules.get("numpy.random")
    return found | {"np.random": numpy_random.mtrand._rand} if numpy_random else found


def _parts(obj: Any, path: tuple[object, ...], seen: set[int]) -> Iterator[tuple[tuple[object, ...], Any]]:
    kind, depth = type(obj), len(path)
    if id(obj) in seen or issubclass(kind, (type, type(sys), torch.Tensor, nn.Module, str, int, float)):
        return
    if kind.__name__ in _WITHOUT_LASTING_STATE and kind.__module__.startswith("accelerate."):
        return
    seen.add(id(obj))
    is_data = issubclass(kind, (torch.utils.data.Dataset, torch.utils.data.Sampler))
    if is_generator(obj) or (depth and is_data and hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        yield path, obj
    holds_samples = kind in (list, tuple) and len(obj) > _MAX_MEMBERS
    if depth < _MAX_DEPTH and not holds_samples:
        # A loader keeps its iterator only after the first pass, which would shift the positions of the rest.
        members = ((name, member) for name, member in members_of(obj) if name != "_iterator")
        for name, member in islice(members, _MAX_MEMBERS):
            yield from _parts(member, (*path, name), seen)
