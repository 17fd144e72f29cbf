"""A weak mapping for the script's objects, which may be unhashable or compare in their own way."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class WeakMap(Generic[Key, Value]):
    """Maps objects by identity, in the order of insertion, and keeps none of them alive.

    Unlike torch's `WeakIdKeyDictionary` it is quick enough for every step, and may be read while a thread adds to it.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Key], Value]] = {}

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __getitem__(self, key: Key) -> Value:
        return self._entries[id(key)][1]

    def __setitem__(self, key: Key, value: Value) -> None:
        entries, identity = self._entries, id(key)
        reference = (
            entries[identity][0] if identity in entries else weakref.ref(key, lambda _: entries.pop(identity, None))
        )
        entries[identity] = reference, value

    def __iter__(self) -> Iterator[Key]:
        return iter([key for reference, _ in self._entries.copy().values() if (key := reference()) is not None])

    def __len__(self) -> int:
        return len(self._entries)

    def items(self) -> list[tuple[Key, Value]]:
        entries = self._entries.copy().values()
        return [(key, value) for reference, value in entries if (key := reference()) is not None]

    def discard(self, key: Key) -> None:
        self._entries.pop(id(key), None)

    def clear(self) -> None:
        self._entries.clear()


class WeakSet(WeakMap[Key, None]):
    """A `WeakMap` without values."""

    def add(self, *keys: Key) -> None:
        for key in keys:
            self[key] = None


def alive(references: Iterable[weakref.ref[Key]]) -> list[Key]:
    """Return the objects that are still there."""
    return [obj for reference in references if (obj := reference()) is not None]
