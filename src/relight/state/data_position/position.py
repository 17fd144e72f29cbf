"""Tracking where a script is in its loops, and leading it back there on a resume.

A position is (section, epoch, pass). A section is one `epochs()` loop, or the stretch before, between or after such
loops. On a resume the script runs from its first line, and every epoch and pass before the saved position is left out.
A `line` is the script's line that loops over a loader, and identifies that loop from one process to the next.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from relight.state.data_position.loader_cursor import LoaderCursor
from relight.state.serialize.objects import load_state, state_of
from relight.state.serialize.rng import global_randomness, is_generator, set_global_randomness

_EPOCH_START = -1
_MAX_SIZES = 16  # A script with a loop of its own has all its passes in one epoch.


class DataPosition:
    """Counts a script's sections, epochs and passes, and keeps the random state at their boundaries.

    `own_generators` are those that the script has passed to its `Run`, and may draw on between passes.
    """

    def __init__(self, own_generators: list[Any]) -> None:
        self._own_generators = own_generators
        self.target: dict[str, Any] = {}  # the record to resume from, until the script has got there
        self.batch = 0
        self.batches_so_far = 0
        self._holds_untrained = False  # whether a framework has taken batches that it has yet to train on
        self._section = self._epoch = 0
        self._pass = _EPOCH_START
        self._random_at_epoch: dict[str, Any] = {}
        self._random_after_pass: dict[str, Any] = {}
        self._training_loops: set[str] = set()
        # A loader that is not in use just now has generators too. They are kept by the line that loops over it.
        self._generators: dict[str, list[Any]] = {}
        self._generator_states: dict[str, list[Any]] = {}
        self._to_restore: dict[str, list[Any]] = {}
        self._restored: list[Any] = []
        self._sizes: dict[int, str | None] = {}  # of the data of each pass in an epoch, in words
        self._saved_sizes: dict[int, str | None] = {}

    @property
    def resuming(self) -> bool:
        return bool(self.target)

    @property
    def has_passes(self) -> bool:
        """Whether the present epoch has begun a pass over a loader."""
        return self._pass != _EPOCH_START

    @property
    def _position(self) -> tuple[int, int, int]:
        return self._section, self._epoch, self._pass

    @contextlib.contextmanager
    def section(self) -> Iterator[None]:
        """Count the block as one `epochs()` loop."""
        self._section += 1
        try:
            yield
        finally:
            self._section, self._epoch, self._pass = self._section + 1, 0, _EPOCH_START

    def enter_epoch(self, epoch: int, *, is_end: bool) -> bool:
        """Move to an epoch, or with `is_end` to the end of the loop. Return False if a resume leaves it out."""
        self._epoch, self._pass = epoch, _EPOCH_START
        if self.resuming:
            wanted = self.target["place"][:2]
            if (self._section, epoch) < wanted and not (is_end and self._section == wanted[0]):
                return False
            self._set_randomness(self.target["random_at_epoch"])
        self._random_at_epoch = self._randomness()
        return True

    def arrives_at_epoch(self, *, is_end: bool) -> bool:
        """Return whether a resume ends at the start of this epoch, and not in one of its passes."""
        return self.resuming and (is_end or self._position >= self.target["place"])

    def enter_pass(self, cursor: LoaderCursor, line: str) -> bool:
        """Move to the next pass, and give its loader's generators their saved states. Return False to leave it out."""
        self._pass += 1
        generators = list(filter(is_generator, cursor.parts))
        if len(states := self._to_restore.pop(line, [])) == len(generators):
            for generator, state in zip(generators, states, strict=True):
                if not any(generator is restored for restored in self._restored):
                    load_state(generator, state)
                    self._restored.append(generator)
        if self.resuming and self._position < self.target["place"]:
            self._set_randomness(self.target["random_after_pass"])
            return False
        return True

    def size_change(self, cursor: LoaderCursor) -> str | None:
        """Note the size of this pass's data, and say once if it was another before the resume."""
        size, before = cursor.size_in_words, self._saved_sizes.pop(self._pass, None)
        self._sizes = {number: old for number, old in self._sizes.items() if number < _MAX_SIZES} | {self._pass: size}
        return (
            f"the data's length is {size}, and was {before} before the resume."
            if size and before and size != before
            else None
        )

    def leave_pass(self, cursor: LoaderCursor, line: str) -> None:
        """Keep the random state after a pass, for a later resume that leaves this pass out."""
        with contextlib.suppress(Exception):  # It may be a device fault that ends the pass.
            self._random_after_pass = self._randomness()
        generators = list(filter(is_generator, cursor.parts))
        # Generators that the script makes anew for each pass have nothing to carry over.
        lasting = list(map(id, self._generators.get(line, generators))) == list(map(id, generators))
        self._generators[line] = generators
        self._generator_states[line] = [state_of(generator) for generator in generators] if lasting else []

    def note_training(self, line: str, has_stepped: bool) -> None:
        """Remember the loop at `line` as a training loop if it has taken a step."""
        if has_stepped:
            self._training_loops.add(line)

    def note_untrained_batches(self, held: bool) -> None:
        self._holds_untrained = held

    def is_training(self, line: str, cursor: LoaderCursor) -> bool:
        """Return whether a resume may start here: in a training loop, or before an epoch's first batch."""
        is_first = self._pass == 0 and not cursor.consumed
        return (line in self._training_loops or is_first) and not self._holds_untrained

    def note_batch(self, cursor: LoaderCursor) -> None:
        self.batch = cursor.consumed - 1
        self.batches_so_far += 1

    def record(self, cursor: LoaderCursor | None) -> dict[str, Any]:
        """Return what a resume from here needs. The keys are part of the checkpoint format."""
        return {
            "place": self._position,
            "pass": cursor and cursor.record(),
            "batches": self.batches_so_far,
            "random": self._randomness(),
            "random_at_epoch": self._random_at_epoch,
            "random_after_pass": self._random_after_pass,
            "generators": self._generator_states,
            "sizes": self._sizes,
        }

    def _randomness(self) -> dict[str, Any]:
        return {**global_randomness(), "own": [state_of(generator) for generator in self._own_generators]}

    def _set_randomness(self, states: dict[str, Any]) -> None:
        set_global_randomness(states)
        for generator, state in zip(self._own_generators, states.get("own", ()), strict=False):
            load_state(generator, state)

    def set_resume_target(self, record: dict[str, Any]) -> None:
        """Begin a resume towards the position in a `record`."""
        self.target, self._saved_sizes = record, dict(record.get("sizes", {}))
        self._sizes = dict(self._saved_sizes)
        self._to_restore, self._generator_states = dict(record["generators"]), dict(record["generators"])

    def skip_to_target(self) -> None:
        """Make the next pass the one to resume in, for a framework that does not run the earlier ones."""
        if self.resuming:
            self._section, self._epoch, wanted = self.target["place"]
            self._pass = wanted - 1

    def fast_forward(self, cursor: LoaderCursor | None) -> str | None:
        """Open the pass at the saved batch. Return how the script's loops are seen to differ from the saved ones."""
        is_at_target = self._position == self.target["place"]
        if cursor and is_at_target and self.target["pass"]:
            self._restored += filter(is_generator, cursor.parts)
            return cursor.fast_forward(self.target["pass"])
        if cursor:
            cursor.open()
        return None if is_at_target else "the script's loops are not those that it was saved in"

    def arrive(self) -> None:
        """End the resume, with the random state of the snapshot."""
        self._set_randomness(self.target["random"])
        self.batches_so_far, self._random_after_pass = self.target["batches"], self.target["random_after_pass"]
        self.target = {}
