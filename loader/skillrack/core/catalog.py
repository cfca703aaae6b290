"""All tools by name. A change swaps in a new snapshot, so readers need no lock, and costs no more than it touches."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from skillrack.model import names
from skillrack.model.events import CatalogChanged
from skillrack.model.names import Identity
from skillrack.model.schema import Checker
from skillrack.model.source import Offer


class Entry:
    """An offer under its final name."""

    def __init__(self, name: str, identity: Identity, offer: Offer) -> None:
        self.name = name
        self.identity = identity
        self.offer = offer
        self.tool = offer.tool if offer.tool.name == name else replace(offer.tool, name=name)

    @cached_property
    def spellings(self) -> tuple[str, ...]:
        """Every name that a restriction may use, the final one first. No cut or collision gets a tool round it."""
        joined = self.identity.joined
        return tuple(dict.fromkeys((self.name, self.identity.spelt, joined, names.sanitise(joined))))

    @cached_property
    def input(self) -> Checker:
        return Checker(self.tool.input_schema)

    @cached_property
    def output(self) -> Checker | None:
        return None if self.tool.output_schema is None else Checker(self.tool.output_schema)


class Snapshot:
    """The catalog at one moment. Never changed."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries

    @cached_property
    def ordered(self) -> tuple[Entry, ...]:
        return tuple(map(self.entries.__getitem__, sorted(self.entries)))


class Catalog:
    def __init__(self, changed: Callable[[CatalogChanged], None]) -> None:
        self.snapshot = Snapshot({})
        self._changed = changed
        self._lock = threading.Lock()
        self._wanting: dict[str, dict[Identity, Offer]] = {}
        self._contested: set[str] = set()
        self._names: dict[Identity, str] = {}

    def find(self, identity: Identity) -> Entry | None:
        entry = self.snapshot.entries.get(self._names.get(identity, ""))
        return entry if entry and entry.identity == identity else None

    def update(self, offers: Iterable[Offer] = (), withdrawn: Iterable[Identity] = ()) -> None:
        changes: dict[Identity, Offer | None] = dict.fromkeys(withdrawn)
        changes.update((offer.identity, offer) for offer in offers)
        if not changes:
            return
        with self._lock:
            event = self._swap(self._rename(changes))
            # Under the lock, so that events keep the order of the changes.
            if event.added or event.changed or event.removed:
                self._changed(event)

    def _rename(self, changes: dict[Identity, Offer | None]) -> dict[Identity, tuple[str, Offer] | None]:
        """The new name of each tool that the changes may affect; None for one that is gone."""
        outcome: dict[Identity, tuple[str, Offer] | None] = dict.fromkeys(changes)
        # A hashed name must avoid every wanted name, so any change can move one.
        touched = set(self._contested)
        for identity, offer in changes.items():
            wanted = identity.wanted
            touched.add(wanted)
            if offer:
                self._wanting.setdefault(wanted, {})[identity] = offer
            else:
                self._wanting.get(wanted, {}).pop(identity, None)
        self._contested.clear()
        for wanted in touched:
            rivals = self._wanting.get(wanted)
            if not rivals:
                self._wanting.pop(wanted, None)
            elif len(rivals) > 1:
                self._contested.add(wanted)
            else:
                ((identity, offer),) = rivals.items()
                outcome[identity] = wanted, offer
        contests = [(wanted, list(self._wanting[wanted])) for wanted in self._contested]
        for identity, name in names.settle(contests, self._wanting):
            outcome[identity] = name, self._wanting[identity.wanted][identity]
        return outcome

    def _swap(self, outcome: dict[Identity, tuple[str, Offer] | None]) -> CatalogChanged:
        before = self.snapshot.entries
        after = dict(before)
        touched = {self._names[identity] for identity in outcome if identity in self._names}
        for name in touched:
            del after[name]
        for identity, named in outcome.items():
            if named is None:
                self._names.pop(identity, None)
                continue
            name, offer = named
            old = before.get(name)
            after[name] = old if old and old.offer is offer else Entry(name, identity, offer)
            self._names[identity] = name
            touched.add(name)
        self.snapshot = Snapshot(after)
        ordered = sorted(touched)
        return CatalogChanged(
            added=tuple(name for name in ordered if name not in before),
            changed=tuple(n for n in ordered if n in before and n in after and _differ(before[n], after[n])),
            removed=tuple(name for name in ordered if name not in after),
        )


def _differ(old: Entry, new: Entry) -> bool:
    return old is not new and (old.tool != new.tool or old.offer.revision != new.offer.revision)
