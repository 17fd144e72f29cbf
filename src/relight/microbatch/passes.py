"""The forward and backward passes of one batch, whole or in micro-batches. A micro-batch is a range of rows."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from relight.guard.gate.rollback import BufferBackup
from relight.microbatch.ddp import DdpSync
from relight.microbatch.grad_stash import GradStash
from relight.microbatch.slicing import BatchSlicer, CannotSplit, UnknownReduction
from relight.microbatch.weighting import LossProbe, is_same_count
from relight.torch_utils.autograd_graph import leaf_of, nodes_from
from relight.torch_utils.tree import map_leaves

Weight = Callable[..., float | Tensor] | Tensor | None


@dataclass
class Passes:
    """Runs `compute_loss` and its backward pass, so that the gradients are those of the whole batch."""

    compute_loss: Callable[..., Tensor]
    batch: tuple[Any, ...]
    weight: Weight
    scaler: Any
    gradients: GradStash
    buffers: BufferBackup
    ddp: DdpSync
    committed: bool  # The gradients are being reduced with other ranks', and cannot be taken back.
    eager: bool = False  # whether to switch `torch.compile` off
    current: range | None = None  # the rows being worked on; None for all

    def whole(self) -> Tensor:
        self.current = None
        with self.ddp.forward(last=True):
            # The containers are copies, since a script may pop the labels out of a dict.
            loss = self._loss_of(map_leaves(lambda leaf: leaf, self.batch))
        self._backward(loss, last=True)
        return loss.detach()

    def in_microbatches(self, slicer: BatchSlicer, microbatches: list[range], *, is_a_sum: bool) -> Tensor:
        """Accumulate the micro-batches' weighted gradients, and return the batch's loss.

        A mean's total weight is known only at the last micro-batch. Until then the gradients are divided by a guess,
        `unit`, and rescaled when the guess changes.
        """
        given = self._given_weights(slicer, microbatches)
        microbatches = [rows for rows in microbatches if not given or given[rows]]
        reference: LossProbe | None = None
        losses, total, unit, last_counted = [], 0.0, float(is_a_sum), microbatches[0]
        for rows in microbatches:
            last = rows is microbatches[-1]
            loss = self._forward(slicer, rows, last=last)
            if given:
                weight = given[rows]
            else:
                probe = LossProbe.of(loss, rows)
                reference = reference or (probe if probe.has_count else None)
                weight = probe.weight_against(reference) if reference else 0
                if is_a_sum and weight and not is_same_count(weight, 1):
                    raise UnknownReduction("its loss is scaled differently from piece to piece")
            total += weight
            if weight:
                last_counted = rows
                losses.append(loss.detach() * weight)
            if total and not is_a_sum and (total > unit or last):
                guess = sum(given.values()) if given else total * slicer.rows / rows.stop
                self.gradients.rescale(unit / guess)
                unit = guess
            if last and not total:  # No row has a label, so this loss is what the batch's would be.
                losses, unit, weight = [loss.detach()], 1, 1
            elif last and not weight and self.ddp.armed:  # The other ranks wait for a backward pass.
                del loss
                loss = self._forward(slicer, last_counted, last=True)
            if weight or (last and self.ddp.armed):
                self._backward(loss * (weight / unit), last=last)
            del loss
        return torch.stack(losses).sum(0) / unit

    def in_lockstep(self, slicer: BatchSlicer, count: int) -> Tensor:
        """Make exactly `count` passes of each kind, as every other rank does, and return the batch's loss.

        No pass can be taken back, so the weights must be known beforehand. Passes beyond the rows get the weight 0.
        """
        microbatches = [rows for rows in slicer.split(count) if rows]
        given = self._given_weights(slicer, microbatches)
        weights = given or {rows: float(len(rows)) for rows in microbatches}
        plan = [(rows, weight / sum(weights.values())) for rows, weight in weights.items() if weight]
        losses, reference = [], None
        for rows, share in plan + [(plan[0][0], 0.0)] * (count - len(plan)):
            self.current = rows
            loss = self._loss_of(slicer.take(rows))
            if not given:
                probe = LossProbe.of(loss, rows)
                reference = reference or probe
                by_rows = is_same_count(probe.weight_against(reference), len(rows) / reference.rows)
                if probe.looks_like_a_sum and not probe.terms.has_constant:
                    share = float(share > 0)
                elif not (by_rows and probe.looks_like_a_mean):
                    raise UnknownReduction("the ranks share every pass, and its loss is not a plain mean over the rows")
            losses.append(loss.detach() * share)
            self._run_backward(loss * share)
            del loss
        return torch.stack(losses).sum(0)

    def probe(self, slicer: BatchSlicer, rows: range) -> LossProbe:
        return LossProbe.of(self._forward(slicer, rows, last=False), rows)

    def check_alone(self) -> None:
        """Raise CannotSplit if `compute_loss` has begun a collective of its own."""
        if self.ddp.other_collectives:
            raise CannotSplit("its passes exchange data with the other ranks, which do not split theirs")

    def _given_weights(self, slicer: BatchSlicer, microbatches: list[range]) -> dict[range, float] | None:
        """Return each micro-batch's weight by the script's `weight=`, if it has passed one."""
        if (weight := self.weight) is None:
            return None
        if not isinstance(weight, Tensor):
            found = {rows: float(weight(*slicer.take(rows))) for rows in microbatches}
        elif weight.shape[:1] == (slicer.rows,):
            found = {rows: float(weight[rows.start : rows.stop].sum()) for rows in microbatches}
        else:
            raise ValueError(f"run.backward: weight has shape {tuple(weight.shape)}, and the batch {slicer.rows} rows")
        if wrong := [value for value in found.values() if not 0 <= value < math.inf]:
            raise ValueError(f"run.backward: the weight of a piece must be 0 or more, and is {wrong[0]}")
        return found if any(found.values()) else {rows: float(len(rows)) for rows in microbatches}

    def _forward(self, slicer: BatchSlicer, rows: range, *, last: bool) -> Tensor:
        self.current, batch = rows, slicer.take(rows)
        with torch.compiler.set_stance("force_eager") if self.eager else nullcontext(), self.ddp.forward(last=last):
            loss = self._loss_of(batch)
        self.check_alone()
        return loss

    def _loss_of(self, batch: tuple[Any, ...]) -> Tensor:
        loss: object = self.compute_loss(*batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"one of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"run.backward: compute_loss must return a tensor with one element, and returned {got}")
        return loss

    def _backward(self, loss: Tensor, *, last: bool) -> None:
        if self.committed or (last and self.ddp.armed):
            self.gradients.join()
            self.committed = True
            self._run_backward(loss)
            return
        self.gradients.set_apart()
        with self.ddp.watching():
            self._run_backward(loss, unseen_by_ddp=self.ddp.armed)
        if not last:
            self.check_alone()

    def _run_backward(self, loss: Tensor, *, unseen_by_ddp: bool = False) -> None:
        loss, device_type = loss if self.scaler is None else self.scaler.scale(loss), loss.device.type
        # The script may call `run.backward` inside an autocast block, where a backward pass does not belong.
        in_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        with torch.autocast(device_type, enabled=False) if in_autocast else nullcontext():
            if not unseen_by_ddp:
                loss.backward()
                return
            leaves = [leaf for node in nodes_from(loss.grad_fn, set()) if (leaf := leaf_of(node)) is not None]
            for leaf, gradient in zip(leaves, torch.autograd.grad(loss, leaves, allow_unused=True), strict=True):
                if gradient is not None:  # It may be a view, or shared by two leaves.
                    leaf.grad = gradient.clone() if leaf.grad is None else leaf.grad.add_(gradient)
