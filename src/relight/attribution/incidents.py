"""Turning a violation, a NaN or an exception into an incident."""

import linecache
import math
from dataclasses import replace
from types import TracebackType

import torch
from torch import Tensor, nn
from torch.multiprocessing.spawn import ProcessRaisedException
from torch.nn.parallel import DistributedDataParallel

from relight.attribution import loading, parameters, ranges, samples, shapes
from relight.attribution.advice import advice_for, advice_for_nan
from relight.attribution.ranges import UNBOUNDED, Number, ValidRange
from relight.attribution.violation import NanOrigin, Violation
from relight.incidents.advice import Advice, Need
from relight.incidents.causes.catalogue import UNRELATED_TO_A_BATCH, cause_named
from relight.incidents.exceptions import (
    MAX_QUOTED_CHARACTERS,
    incident_of_exception,
    is_batch_of_one_error,
    message_of,
)
from relight.incidents.incident import Incident
from relight.loop.data.batches import Batch, CandidateBatches
from relight.loop.data.waiting import wait_for
from relight.loop.hand_update import HandUpdate
from relight.loop.tracker import LoopTracker
from relight.supervisor.watchdog.hang import explain_wait
from relight.torch_utils import compat, loader_compat
from relight.torch_utils.callsite import CallSite, cell_name, innermost_module_call, place_in_worker, site_of_traceback
from relight.torch_utils.cuda import may_sync
from relight.torch_utils.distributed import own_rank
from relight.torch_utils.module_compat import own_buffers, own_parameters
from relight.torch_utils.modules import joined, named_modules_in, parameters_of, unwrap, unwrapped_path
from relight.torch_utils.warn_once import WarnOnce
from relight.util.files import display_path
from relight.util.format import listed

_UNPROTECTED_CHILD_ADVICE = "That process was not protected: put `relight run` in front of the command."
_SHORT_BATCH_ADVICE = (
    "Probably the code counts on a full batch, and an epoch's last is smaller: take the size from the batch itself, "
    "or pass drop_last=True to the DataLoader."
)
_FLOAT16_ADVICE = "In float16, Adam's eps of 1e-8 rounds to 0: keep the weights in float32 and use autocast instead."
_GRAPH_ADVICE = "Run the step without the graph, so that relight sees the loss and the gradients, and names the batch."
_WEIGHTS_ADVICE = "Look at the learning rate and eps, and at any code that writes to the weights outside the optimizer."
_WRITE_ADVICE = (
    "Make that line out of place (x = x + y for x += y; torch.cat or torch.where for x[i] = y), or clone() the tensor "
    "before the write."
)
_STEP_TOO_EARLY_ADVICE = (
    "optimizer.step() changes the weights in place: call it only after every backward pass that goes through them, or "
    "run the forward pass again after it.",
    "detach() a tensor from before the step that needs no gradient, such as a hidden state or a GAN's fake batch.",
)
_BUFFERS_ADVICE = (
    "DDP overwrites the buffers at each forward pass. For two passes before one backward, join their batches, or pass "
    "broadcast_buffers=False."
)
_OF_THE_MODEL = ("ddp-unused-parameters", "in-place-autograd", "backward-twice")  # and not of any sample
# The guard sits on the op that launches the kernel. These are the ops above it, by the torch.nn.functional name
# that calls them.
_OUTER_OPS = {
    "cross_entropy": "cross_entropy_loss",
    "nll_loss": "nll_loss",
    "embedding_bag": "embedding_bag",
    "multilabel_margin_loss": "multilabel_margin_loss",
}


class IncidentBuilder:
    """Builds incidents that name the module, the line, the value and the samples."""

    def __init__(self, loop: LoopTracker) -> None:
        self._loop, self._models = loop, loop.models
        self.blamed: Batch | None = None  # the batch of the latest incident
        self._said_of_samples: tuple[str, ...] = ()  # in that incident
        self._warn_once = WarnOnce("Working out the details of an incident")

    def forget_batch(self) -> None:
        self.blamed = None

    @may_sync
    def of_violation(self, violation: Violation) -> Incident:
        """Describe a value that was outside an op's valid range."""
        context, allowed, value = violation.context, violation.range, violation.value
        subject = op = _OUTER_OPS.get(context.site.functional or "", context.op)
        # An update by hand is counted only after the next forward pass.
        is_by_hand = isinstance(self._loop.main_optimizer, HandUpdate)
        incident = _at(allowed.kind.cause, self._loop.steps_by_now() if is_by_hand else context.step, context.site)
        with self._warn_once:
            incident, subject = self._with_module(incident, context.site, op)
            incident = incident.with_advice(*advice_for(violation, op))
            incident = self._with_samples(incident, samples.holding_value(violation))
        summary = f"{subject} got {allowed.kind.noun} {_number(value)}; it takes {_taken(allowed)}."
        incident = replace(incident, op=op, phase=context.site.phase or "forward", summary=summary)
        return replace(incident, size=allowed.size, value=value if math.isfinite(value) else None)

    def of_non_finite(
        self, site: CallSite, batches: CandidateBatches, loss: Number | None, parameters: list[Tensor], total: int
    ) -> Incident:
        """Describe a `loss` that is not finite, or `parameters`, out of `total`, whose gradients are not."""
        gradients = self._gradients_named(parameters, total)
        if loss is None:
            summary = f"The loss is finite, but {gradients} not."
            advice = [
                "Some op has an infinite slope here, such as sqrt, norm, log, acos or a division at 0, even inside "
                "torch.where: add a small epsilon to its input.",
                Advice.when(Need.REPLAY, "`relight replay` names that op, and the sample."),
            ]
        elif parameters:
            summary = f"The loss is {_number(loss)}, and {gradients} not finite."
            advice = [
                "Look for a log of 0, a division by 0 or an overflow. If the loss was rising, lower the learning rate.",
                Advice.when(Need.REPLAY, "`relight replay` names the op that made it, and the sample."),
            ]
        else:
            summary = f"The loss is {_number(loss)}, but the gradients are finite, so the weights are unharmed."
            advice = [
                "A mean over nothing gives this, as when every label in a batch is ignored: leave such samples out. "
                "Any average that includes this loss is spoiled too."
            ]
        incident = _at("non-finite", self._loop.step, site)
        with self._warn_once:
            in_the_data = samples.holding_non_finite(batches)
            incident = self._with_samples(incident, in_the_data or samples.whole_batches(batches))
            if in_the_data:
                advice = ["Remove or repair those values in the data, for instance with torch.nan_to_num."]
        return replace(incident, phase="backward" if loss is None else "forward", summary=summary, advice=advice)

    def of_exception(self, error: BaseException, fault: RuntimeError | None = None) -> Incident:
        """Describe an exception that the guard did not raise. The `fault` of a lost device is the cause behind it."""
        site, batches = site_of_traceback(error.__traceback__), self._loop.batches.candidates()
        if site.phase == "data" and (in_worker := place_in_worker(message_of(error))):
            site.file, site.line = in_worker
        incident = incident_of_exception(error)
        if fault and (behind := incident_of_exception(fault)).summary != incident.summary:
            incident = behind.with_details(f"It first showed as {incident.summary.rstrip('.')}.")
        incident = replace(incident, step=self._loop.step, phase=site.phase, rank=own_rank())
        incident = at_line(incident, site.file, site.line)
        self.blamed, self._said_of_samples = next(iter(batches.likely), None), ()
        if isinstance(error, ProcessRaisedException):
            incident = replace(incident, advice=[_UNPROTECTED_CHILD_ADVICE, *incident.advice])
        if cause_named(incident.cause).unlocated:
            late = "A device reports such an error late, so its cause may lie before this line."
            incident = replace(incident.with_details(late), phase=None)
            return self._with_samples(incident, samples.whole_batches(CandidateBatches(batches.likely)))
        with self._warn_once:
            incident, subject = self._with_module(incident, site, None)
            is_shape_error = incident.cause == "shape-mismatch"
            if is_shape_error and (with_shapes := _with_shapes(incident, subject, error.__traceback__)):
                incident = with_shapes
            elif subject:
                incident = incident.with_details(f"It was raised in {subject.rstrip(',')}.")
            about_size = is_shape_error or is_batch_of_one_error(error)
            if site.phase == "data" and (batch := self._loop.batches.latest):
                incident = self._of_loader(incident, batch, error)
            elif incident.cause in _OF_THE_MODEL:
                incident = self._with_parameters(incident, error)
            elif about_size and (short := samples.short_batch(batches)):
                incident = self._with_samples(replace(incident, advice=[_SHORT_BATCH_ADVICE, *incident.advice]), short)
            elif site.phase is not None or incident.cause not in UNRELATED_TO_A_BATCH:
                incident = self._with_samples(incident, samples.whole_batches(batches))
        return incident

    def of_weights(
        self, finite_at: int | None, site: CallSite, parameters: list[Tensor], total: int, gradients_unseen: bool
    ) -> Incident:
        """Describe `parameters`, out of `total`, that are no longer finite. They last were after step `finite_at`."""
        step = max(self._loop.step - 1, 0)
        which = f"all {total} parameters" if len(parameters) == total > 1 else listed(self._names(parameters))
        update = "an update in a CUDA graph" if gradients_unseen else "an update with finite gradients"
        summary = f"After {update}, there is NaN or infinity in {which}."
        incident = replace(_at("non-finite", step, site), phase="optimizer", summary=summary)
        if finite_at is None or finite_at < step:
            incident = incident.with_details(f"It may have been an earlier update, from step {finite_at or 0} on.")
        if gradients_unseen:
            incident = incident.with_advice(_GRAPH_ADVICE)
        if any(parameter.dtype == torch.float16 for parameter in parameters):
            incident = incident.with_advice(_FLOAT16_ADVICE)
        return incident.with_advice(_WEIGHTS_ADVICE)

    def of_nan_origin(self, origin: NanOrigin) -> Incident:
        """Describe the op that a replay has traced a NaN or an infinity to."""
        incident, subject = self._with_module(_at("non-finite", 0, origin.site), origin.site, origin.op)
        value = "NaN" if origin.made_nan else "infinity"
        if origin.came_with_input:
            summary = f"{subject} was given {value}, which was in the data or the weights before the step."
            advice = "Remove or repair those values, for instance with torch.nan_to_num."
        else:
            made = {"backward": f"The backward pass of {subject}", "optimizer": f"The optimizer's {subject}"}
            summary = f"{made.get(origin.phase, subject)} made the first {value}."
            advice = advice_for_nan(origin)
        incident = replace(incident, op=origin.op, phase=origin.phase, summary=summary, advice=[advice])
        return self._with_samples(incident, samples.whole_batches(self._loop.batches.candidates()))

    def with_samples_instead(self, incident: Incident, match: samples.SampleMatch) -> Incident:
        """Return the latest incident with a better match in the place of what it has said of its samples."""
        others = [detail for detail in incident.details if detail not in self._said_of_samples]
        return self._with_samples(replace(incident, details=others), match)

    def with_write(self, incident: Incident, tensor: Tensor, saved_at: CallSite, op: str, site: CallSite) -> Incident:
        """Return the incident of a failed backward pass, moved to the `op` that wrote to a `tensor` it needs."""
        is_update = site.phase == "optimizer"
        located, subject = self._with_module(incident, site, op)
        what = self._name_of_state(tensor) or f"a tensor of shape {tuple(tensor.shape)}"
        writer = "optimizer.step()" if is_update else subject
        summary = f"{writer} writes in place to {what}, which an earlier op has saved for the backward pass."
        uses = {"It was saved at": quoted(saved_at.file, saved_at.line)}
        uses["The backward pass failed at"] = f"{incident.file}:{incident.line}   {incident.source}"
        advice = _STEP_TOO_EARLY_ADVICE if is_update else [_WRITE_ADVICE]
        if site.modules and getattr(site.modules[0], "inplace", False) is True:
            advice = [f"Make that {type(site.modules[0]).__name__} work out of place: pass inplace=False.", *advice]
        details = [f"{words} {line}" for words, line in uses.items() if line]
        incident = replace(located, op=op, summary=summary, details=details, advice=advice)
        return at_line(incident, site.file, site.line)

    def _name_of_state(self, tensor: Tensor) -> str | None:
        """Return the name of the parameter or buffer whose memory the tensor shares, if any."""
        for root in self._models.roots:
            for path, module in named_modules_in(root):
                for name, state in (*own_parameters(module), *own_buffers(module)):
                    if compat.storage_id(state) == compat.storage_id(tensor):
                        return f"{unwrapped_path(root, joined(path, name))} of the {type(unwrap(root)).__name__}"
        return None

    def _of_loader(self, incident: Incident, batch: Batch, error: BaseException) -> Incident:
        if not loader_compat.is_timeout(error) or (wait := wait_for(batch)).worker is None:
            return self._with_samples(incident, loading.failing_to_load(batch))
        incident = at_line(incident, *wait.place) if wait.place else incident
        return explain_wait(incident, wait.samples, wait.worker, has_line=bool(wait.place))

    def _with_parameters(self, incident: Incident, error: BaseException) -> Incident:
        """Add the parameters that DDP has missed, or the state that was written to before the backward pass."""
        if incident.cause == "ddp-unused-parameters":
            return incident.with_details(*filter(None, [parameters.ddp_complaint(error)]))
        self._models.search_if_due()
        for tensor in parameters.overwritten_tensors(error):
            if name := self._name_of_state(tensor):
                incident = incident.with_details(f"The backward pass needs {name}, which has been written to since.")
                return self._with_writer(incident, tensor)
        return incident

    def _with_writer(self, incident: Incident, state: Tensor) -> Incident:
        for optimizer, use in self._models.uses.items():
            if use.stepped and compat.storage_id(state) in map(compat.storage_id, parameters_of(optimizer)):
                guess = f"Probably its optimizer did that, at {quoted(*use.first_step) or 'its last step'}"
                return replace(incident.with_details(guess), advice=_STEP_TOO_EARLY_ADVICE)
        is_ddp = any(isinstance(root, DistributedDataParallel) for root in self._models.roots)
        return replace(incident, advice=[_BUFFERS_ADVICE, *incident.advice]) if is_ddp else incident

    def _with_samples(self, incident: Incident, match: samples.SampleMatch) -> Incident:
        self.blamed, self._said_of_samples = match.batch, match.details
        return replace(incident.with_details(*match.details), samples=match.samples, samples_exact=match.exact)

    def _with_module(self, incident: Incident, site: CallSite, op: str | None) -> tuple[Incident, str]:
        """Return the incident with its module, and a subject for its summary, such as "emb, an Embedding(55, 32),"."""
        located = self._models.locate(site.modules)
        if not site.modules:
            return incident, op or ""
        innermost = site.modules[0]
        if isinstance(innermost, torch.fx.GraphModule):  # Compiling has merged the modules.
            return incident, f"{op or 'an op'} in compiled code"
        if located is None:
            return incident, type(innermost).__name__
        module, path, _ = located
        if module is not innermost:
            return replace(incident, module=path), f"{type(innermost).__name__} in {shapes.path_in_words(path)}"
        name = shapes.subject(path, innermost)
        does_it_itself = isinstance(innermost, (nn.Embedding, nn.EmbeddingBag)) or op is None
        return replace(incident, module=path), name if does_it_itself else f"{op} in {name}"

    def _gradients_named(self, parameters: list[Tensor], total: int) -> str:
        if len(parameters) == total > 1:
            return f"the gradients of all {total} parameters are"
        names = self._names(parameters)
        return f"the gradient of {names[0]} is" if len(names) == 1 else f"the gradients of {listed(names)} are"

    def _names(self, parameters: list[Tensor]) -> list[str]:
        names = self._models.parameter_names()
        return [names.get(id(weight), f"a tensor of shape {tuple(weight.shape)}") for weight in parameters]


def at_line(incident: Incident, file: str | None, line: int | None) -> Incident:
    """Return the incident with a line of the script, or of a notebook's cell, as its location."""
    if not (file and line):
        return incident
    source = linecache.getline(file, line).strip()[:MAX_QUOTED_CHARACTERS] or None
    return replace(incident, file=cell_name(file) or display_path(file), line=line, source=source)


def quoted(file: str | None, line: int | None) -> str | None:
    """Return a line of the script as a message shows it, such as "train.py:7   x += 1"."""
    at = at_line(Incident(cause="exception"), file, line)
    return f"{at.file}:{at.line}   {at.source or ''}".rstrip() if at.file else None


def _at(cause: str, step: int, site: CallSite) -> Incident:
    return at_line(Incident(cause=cause, step=step, phase=site.phase, rank=own_rank()), site.file, site.line)


def _with_shapes(incident: Incident, subject: str, trace: TracebackType | None) -> Incident | None:
    """Return the incident with the shapes that the failing module got and takes, or None if they are unknown."""
    call = innermost_module_call(trace)
    inputs = shapes.inputs_of(call.f_locals) if call else []
    if call is None or not inputs:
        return None
    module = call.f_locals["self"]
    taken = shapes.shapes_taken(module)
    summary = f"{subject} got {shapes.shapes_got(inputs)}{f'; it takes {taken}' if taken else ''}."
    advice = shapes.shape_advice(module, inputs) or incident.advice
    return replace(incident.with_details(incident.summary), summary=summary, advice=advice)


def _taken(allowed: ValidRange) -> str:
    """Return the words that complete "it takes ..."."""
    if allowed.kind.demand:
        return allowed.kind.demand.format(size=allowed.size)
    if allowed.high < allowed.low:
        return "none, being empty"
    if allowed.high == UNBOUNDED:
        return f"{allowed.low} or more"
    taken = f"{allowed.low} to {allowed.high}"
    if allowed.ignored is not None and not allowed.low <= allowed.ignored <= allowed.high:
        taken += f", or {allowed.ignored} to ignore"
    if allowed.dimension is not None and allowed.kind is ranges.INDEX:
        taken += f" along dimension {allowed.dimension}"
    return taken


def _number(value: Number) -> str:
    if isinstance(value, int):
        return str(value)
    rounded = f"{value:.6g}"
    return repr(value) if float(rounded) in (0, 1) else rounded  # 1.0000001 must not read as 1.
