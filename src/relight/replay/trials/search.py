"""Looking into a failure in the run itself, once its state is saved. Every trial is a fork of one sandbox."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from relight.attribution.incidents import IncidentBuilder
from relight.attribution.loading import failing_to_load, sentence_on
from relight.attribution.refetch import in_torch_sandbox
from relight.attribution.samples import SampleMatch, comes_from
from relight.guard.errors import incident_in
from relight.guard.gate.gate import Gate
from relight.guard.ops.guard import OpGuard
from relight.guard.ops.kernels import install_kernels
from relight.incidents.advice import Advice, Need
from relight.incidents.exceptions import message_of
from relight.incidents.incident import Incident
from relight.loop.data.batches import Batch, samples_of
from relight.loop.data.outlines import Difference, differences, outline_of
from relight.loop.models import ModelRegistry
from relight.loop.tracker import LoopTracker
from relight.replay.bisect import bisect_batch, filled
from relight.replay.cpu_mode import stop_compiling
from relight.replay.trials.batch_sources import BatchSource, batch_sources, from_dataset, loaded_samples
from relight.replay.trials.step_code import SAME_BATCH, StepCode, step_codes
from relight.replay.trials.watches import Failure, Outcome, is_about_nan, watch_for
from relight.torch_utils import autograd_compat, compat
from relight.torch_utils.autograd_graph import nodes_from
from relight.torch_utils.loader_compat import is_worker_crash
from relight.torch_utils.patching import wrap
from relight.util.patches import Function, Patch
from relight.util.sandbox import cut_off, in_fork

Trial = Callable[[list[int]], Outcome]  # tries a batch of these rows

_TIME_LIMIT_S = 15.0
_IDLE_LIMIT_S = 1.0  # A step that sleeps waits for a thread or a rank that the fork does not have.
_MAX_DIFFERENCES_TRIED = 4
_GUARD_CAUSES = ("index-out-of-range", "label-out-of-range", "probability-out-of-range")
_GRAPH_CAUSES = ("in-place-autograd", "backward-twice")
_SAMPLE_CAUSES = (
    *_GUARD_CAUSES,
    *("exception", "non-finite", "shape-mismatch", "dtype-mismatch"),
    *("corrupt-sample", "dataset-format", "image-tokens-truncated", "sequence-too-long"),
)


def look_closer(failure: Failure, random_state: Tensor | None) -> Incident:
    """Return the failure's incident with what trials find out within the time limit, or else unchanged.

    `random_state` is that of the CPU's generator when the batch was fetched.
    """
    incident, batch = failure.incident, failure.loop.batches.latest
    if batch and batch.fetcher and is_worker_crash(failure.error):
        return in_torch_sandbox(_TIME_LIMIT_S, _search_crash, failure, batch) or incident
    if incident.phase == "data" and batch and batch.failure:
        if incident.op:  # The guard has described it before the loader's frames could be read.
            incident = failure.builder.with_samples_instead(incident, failing_to_load(batch))
        # The guard does not see what a worker does.
        if not batch.samples or (incident.samples_exact and (incident.op or incident.cause not in _GUARD_CAUSES)):
            return incident
        return in_torch_sandbox(_TIME_LIMIT_S, _search_loader, replace(failure, incident=incident), batch) or incident
    if not _may_show_more(failure):
        return incident
    weights, found = failure.loop.models.parameters, None
    if weights and all(weight.is_cpu for weight in weights):  # A fork cannot use an accelerator.
        found = in_torch_sandbox(_TIME_LIMIT_S, _search_step, failure, failure.builder.blamed, random_state)
    return found or _left_to_replay(incident)


def _may_show_more(failure: Failure) -> bool:
    incident = failure.incident
    if incident.phase in ("data", "optimizer") or incident.worker_died or incident.step != failure.loop.step:
        return False
    has_rows = failure.builder.blamed is not None and not incident.samples_exact
    return incident.cause in _GRAPH_CAUSES or is_about_nan(incident) or (has_rows and incident.cause in _SAMPLE_CAUSES)


def _left_to_replay(incident: Incident) -> Incident:
    """Add the advice to replay, unless the gate or the guard has described the failure, with advice of their own."""
    if incident.cause == "in-place-autograd":
        return incident.with_advice(Advice.when(Need.REPLAY, "`relight replay` names the line that writes."))
    if incident.samples and incident.error_type and incident.cause in _SAMPLE_CAUSES:
        return incident.with_advice(Advice.when(Need.REPLAY, "If one sample is the cause, `relight replay` names it."))
    return incident


# A failure in the step


def _search_step(failure: Failure, batch: Batch | None, random_state: Tensor | None) -> Iterator[Incident]:
    """Yield ever better incidents, so that the time limit does not lose what has been found."""
    stop_compiling()
    wrap(ExitStack(), Patch.DDP_FORWARD, lambda _, parallel, *args, **kwargs: parallel.module(*args, **kwargs))
    if not _can_run_backward():
        wrap(ExitStack(), Patch.BACKWARD, _only_unpack)
    if random_state is not None:
        torch.set_rng_state(random_state)
    codes = step_codes(failure.error, batch)
    for source in batch_sources(batch) if batch and codes else ():
        for code in codes:
            trial = functools.partial(_try_step, failure, code, source)
            if batch and (found := trial(_rows_of(batch)).incident):
                yield found
                if found.cause not in _GRAPH_CAUSES and not found.samples_exact:
                    yield _with_failing_rows(failure, found, batch, trial) or found
                return
    for code in codes:
        if found := _try_step(failure, code, lambda _: SAME_BATCH, []).incident:
            yield found
            return


def _can_run_backward() -> bool:
    """Return whether autograd works in this fork. It refuses once it has started a thread for any accelerator."""
    with suppress(RuntimeError), torch.enable_grad():
        torch.ones((), requires_grad=True).backward()
        return True
    return False


def _only_unpack(original: Function, /, *args: Any, **kwargs: Any) -> None:
    """Stand in for a backward pass: ask for the saved tensors, as it would, and compute nothing."""
    seen: set[Node] = set()
    for output in compat.tensors_in(args[:1], kwargs.get("tensors")):
        for node in nodes_from(output.grad_fn, seen):
            autograd_compat.unpack_all(node)


def _try_step(failure: Failure, code: StepCode, source: BatchSource, rows: list[int]) -> Outcome:
    def work() -> Outcome:
        data = source(rows)
        cut_off()
        wrap(ExitStack(), Patch.NEXT_BATCH, lambda *_: data)  # The step's code may fetch its batch itself.
        return watch_for(failure.incident)(failure, lambda: code.run(data), code.variables)

    return in_fork(lambda: [work()], idle_s=_IDLE_LIMIT_S) or Outcome()


# A failure in the loader


def _search_loader(failure: Failure, batch: Batch) -> Iterator[Incident]:
    if not isinstance(batch.plain_keys, list):
        yield from filter(None, [_try_loading(failure, lambda _: batch.fetcher.fetch(batch.plain_keys), []).incident])
        return
    trial = functools.partial(_try_loading, failure, from_dataset(batch))
    if found := trial(_rows_of(batch)).incident:
        yield found
        if not found.samples_exact:
            alone = _with_failing_rows(failure, found, batch, trial)
            yield alone or _with_odd_rows(failure, found, batch, trial) or found


def _search_crash(failure: Failure, batch: Batch) -> Iterator[Incident]:
    """Load the samples that the workers still owed, until one of them ends the fork that does so."""

    def loading() -> Iterator[int | None]:
        for keys in batch.loader.requests.values() if batch.fetcher.auto_collation else ():
            for sample in samples_of(keys) or ():
                yield sample
                with suppress(Exception):
                    batch.fetcher.fetch([sample])
        yield None

    # If every sample crashes, that may be the sandbox's doing, as for a dataset that writes to shared memory.
    if (sample := in_fork(loading)) is not None and in_fork(functools.partial(_loads_another, batch, sample)):
        said = f"{comes_from([sample], batch.fetcher.dataset)}: loading that again crashes the process."
        found = replace(failure.incident, phase="data")
        yield failure.builder.with_samples_instead(found, SampleMatch([sample], True, (said,)))


def _loads_another(batch: Batch, sample: int) -> Iterator[bool]:
    batch.fetcher.fetch([sample - 1 if sample else 1])
    yield True


def _try_loading(failure: Failure, source: BatchSource, rows: list[int]) -> Outcome:
    def work() -> Outcome:
        try:
            with _guarded():
                source(rows)
        except Exception as error:
            kind, original = type(error).__name__, failure.error
            if kind != type(original).__name__ and not message_of(original).startswith(f"Caught {kind} "):
                return Outcome()
            incident = failure.incident
            if seen := incident_in(error):
                names = ("cause", "op", "value", "size", "summary", "advice")
                incident = replace(incident, **{name: getattr(seen, name) for name in names})
            return Outcome(incident=incident)
        return Outcome(passed=True)

    return in_fork(lambda: [work()]) or Outcome()


@contextmanager
def _guarded() -> Iterator[None]:
    """Have a bad value's facts added to the error that it raises. A fork has lost the trainer's guard."""
    loop = LoopTracker(ModelRegistry(), lambda _: None)
    builder = IncidentBuilder(loop)
    guard = OpGuard(loop, Gate("stop", loop, builder, lambda _: None), builder)
    with ExitStack() as undo:
        install_kernels(undo, lambda: guard)
        yield


# The rows at fault


def _rows_of(batch: Batch) -> list[int]:
    return list(range(len(batch.samples or ())))


def _with_failing_rows(failure: Failure, found: Incident, batch: Batch, trial: Trial) -> Incident | None:
    """Return the incident with the samples that fail by themselves, if the batch passes without them."""

    def fails(rows: list[int]) -> bool:
        again = trial(rows).incident
        return again is not None and again.op == found.op

    rows = bisect_batch(len(_rows_of(batch)), fails)
    if not rows or not _passes_without(rows, batch, trial):
        return None
    return _blaming(failure, found, batch, rows)


def _with_odd_rows(failure: Failure, found: Incident, batch: Batch, trial: Trial) -> Incident | None:
    """Return the incident with the samples that are unlike the rest, if the batch passes without them."""
    suspects = dict.fromkeys(tuple(each.odd_rows) for each in _differences(batch) if each.odd_rows)
    for rows in sorted(suspects, key=len)[:_MAX_DIFFERENCES_TRIED]:
        if _passes_without(list(rows), batch, trial):
            return _blaming(failure, found, batch, list(rows))
    return None


def _passes_without(rows: list[int], batch: Batch, trial: Trial) -> bool:
    rest = [row for row in _rows_of(batch) if row not in rows]
    return bool(rest) and trial(filled(rest, len(_rows_of(batch)))).passed


def _differences(batch: Batch) -> list[Difference]:
    return differences(list(map(outline_of, loaded_samples(batch) or ())))


def _blaming(failure: Failure, found: Incident, batch: Batch, rows: list[int]) -> Incident:
    samples = sorted({(batch.samples or [])[row] for row in rows})
    details = [f"{comes_from(samples, batch.fetcher.dataset)}; tried again, the rest of the batch does not fail there."]
    if found.phase == "data":
        details += [sentence_on(batch, each) for each in _differences(batch) if each.odd_rows == rows][:1]
    return failure.builder.with_samples_instead(found, SampleMatch(samples, True, tuple(details), batch))
