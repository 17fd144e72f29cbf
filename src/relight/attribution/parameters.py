"""Naming the parameters and buffers that an error of autograd's or of DDP's is about."""

import re
import traceback

from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from relight.attribution.names import covering
from relight.incidents.exceptions import message_of
from relight.torch_utils import autograd_compat, dist_compat
from relight.torch_utils.autograd_graph import nodes_from
from relight.torch_utils.modules import instances_of, named_parameters_in
from relight.util.format import listed

_MAX_NAMES = 8


def overwritten_tensors(error: BaseException) -> list[Tensor]:
    """Return the saved tensors that have been written to, in the graph whose backward pass has raised the error."""
    seen: set[Node] = set()
    nodes = [node for output in autograd_compat.outputs_of_backward(error) for node in nodes_from(output.grad_fn, seen)]
    return [tensor for node in nodes for tensor in autograd_compat.overwritten_in(node)]


def ddp_complaint(error: BaseException) -> str | None:
    """Return a sentence with the names of the parameters that DDP's error gives by number."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "forward"]
    found = [each for each in callers if isinstance(each, DistributedDataParallel)][-1:]
    if len(found := found or instances_of(DistributedDataParallel)) != 1:
        return None
    parallel, message = found[0], message_of(error)
    names = {id(parameter): name for name, parameter in named_parameters_in(parallel.module)}
    in_order = [names.get(id(parameter), "?") for parameter in dist_compat.reduced_parameters(parallel)]
    if twice := re.search(r"Parameter at index (\d+)", message):
        return f"DDP got the gradient of {in_order[int(twice[1])]} twice in one step."
    message += dist_compat.complaint_of_reducer(parallel)  # Lightning replaces the error's text.
    if not (numbers := re.search(r"did not receive grad for rank \d+:((?: \d+)+)( \.\.\.)?", message)):
        return None
    unused = [in_order[int(number)] for number in numbers[1].split()]
    if len(unused) > _MAX_NAMES:
        unused = [name if name in unused else f"{name}.*" for name in covering(unused, in_order)]
    return f"In the step before, no gradient reached {listed(unused)}{', and more' if numbers[2] else ''}."
