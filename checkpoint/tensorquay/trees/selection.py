"""Names and patterns, as `select`, `rename` and `allow_missing` take them."""

import bisect
import difflib
import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from tensorquay.trees import keys, skeletons
from tensorquay.trees.description import GAP, Ref
from tensorquay.trees.skeletons import Leaf
from tensorquay_core.lazy import lazy
from tensorquay_fs import errors

Patterns: TypeAlias = str | Iterable[str] | Callable[[str], bool]
Renaming: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]


def suggestion(name: str, known: Collection[str]) -> str:
    """Return a sentence that offers a similar name, if one is quickly found."""
    close = difflib.get_close_matches(name[:200], known, 1, 0.7) if len(known) <= 5000 else []
    return f" Did you mean {close[0]!r}?" if close else ""


class Names:
    """Finds things by name, by stored key, by a subtree's name or by a wildcard."""

    def __init__(self, names: Sequence[str], stored_keys: Mapping[str, int] | None = None) -> None:
        self.names = names
        self._exact: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            self._exact.setdefault(name, []).append(position)
        for key, position in (stored_keys or {}).items():
            self._exact[key] = [position]
            self._exact.setdefault(key.removesuffix(keys.VALUE_SUFFIX), [position])

    @classmethod
    def of(cls, found: Sequence[Leaf]) -> "Names":
        stored_keys = {leaf.node.key: at for at, leaf in enumerate(found) if type(leaf.node) is Ref}
        return cls([leaf.name for leaf in found], stored_keys)

    def under(self, name: str) -> list[tuple[int, str]]:
        """Give what has exactly this name or else lies below it, each with the rest of its name."""
        if name in self._exact:
            return [(position, "") for position in self._exact[name]]
        stems = (name,) if name[-1:] in ("", "/", ".") else (f"{name}/", f"{name}.")
        found = sorted(at for stem in stems for at in self._starting_with(stem))
        return [(at, self.names[at][len(name) :]) for at in found]

    def matching(self, patterns: Patterns) -> dict[str, list[int]]:
        """Return what each pattern matches."""
        if callable(patterns):
            return {"the function": [at for at, name in enumerate(self.names) if patterns(name)]}
        return {pattern: self._matches(pattern) for pattern in _strings(patterns)}

    def chosen(self, patterns: Patterns, option: str, where: str) -> set[int]:
        """Return all that the patterns match. It is an error if one matches nothing."""
        matches = self.matching(patterns)
        self.refuse_unmatched([p for p, found in matches.items() if not found], option, where)
        return {position for found in matches.values() for position in found}

    def refuse_unmatched(self, unmatched: Sequence[str], option: str, where: str) -> None:
        if unmatched:
            raise errors.InvalidArgumentError(
                f"{option}: nothing in {where} matches {', '.join(map(repr, unmatched))}."
                + suggestion(unmatched[0], self.names)
            )

    @lazy
    def _alphabetical(self) -> list[int]:
        return sorted(range(len(self.names)), key=self.names.__getitem__)

    def _starting_with(self, stem: str) -> list[int]:
        def start(at: int) -> str:
            return self.names[at][: len(stem)]

        order = self._alphabetical
        first = bisect.bisect_left(order, stem, key=start)
        return order[first : bisect.bisect_right(order, stem, first, key=start)]

    def _matches(self, pattern: str) -> list[int]:
        # A name wins over a wildcard, so that one with brackets in it needs no escaping.
        if literal := [position for position, _ in self.under(pattern)]:
            return literal
        wildcard = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '/*')}")
        if ".ATTRIBUTES" not in pattern:  # Or `a/*/*` would match the key of `a/b`.
            return [at for at, name in enumerate(self.names) if wildcard.match(name)]
        return [at for name, found in self._exact.items() if wildcard.match(name) for at in found]


def _strings(patterns: Any) -> list[str]:
    listed = (
        list(patterns)
        if isinstance(patterns, Iterable) and not isinstance(patterns, str)
        else [patterns]
    )
    if not all(isinstance(pattern, str) for pattern in listed):
        raise errors.InvalidArgumentError(
            f"expected a name, a list of names or a function, not {patterns!r}"
        )
    return listed


def reshape(
    skeleton: Any, select: Patterns | None, rename: Renaming | None, flat: bool, url: str
) -> Any:
    """Move what `rename` names, then keep what `select` matches by its old name or its new one."""
    found = list(skeletons.leaves(skeleton))
    old = Names.of(found)
    moved = _new_names(old, rename, url) if rename else {}
    placed = {at: leaf for at, leaf in enumerate(found) if at not in moved}
    if moved:
        homes: dict[str, int] = {}
        for at, name in moved.items():
            if name is not None and homes.setdefault(name, at) != at:
                raise errors.InvalidArgumentError(
                    f"rename: both {old.names[homes[name]]!r} and {old.names[at]!r} become {name!r}"
                )
        # What is moved onto a name takes the place of what was there.
        placed = {at: leaf for at, leaf in placed.items() if old.names[at] not in homes}
        placed |= {at: _moved(found[at], name, flat) for name, at in homes.items()}
    if select is not None:
        select = select if callable(select) else _strings(select)
        matches = old.matching(select)
        if moved:
            origins = list(homes.values())
            for pattern, more in Names(list(homes)).matching(select).items():
                matches[pattern] += [origins[at] for at in more]
        old.refuse_unmatched([p for p, hits in matches.items() if not hits], "select", repr(url))
        kept = {at: placed.pop(at) for hits in matches.values() for at in hits if at in placed}
        placed = kept | _gaps(placed, kept.values())
    return skeletons.assemble([placed[at] for at in sorted(placed)])


def _gaps(dropped: Mapping[int, Leaf], kept: Iterable[Leaf]) -> dict[int, Leaf]:
    """Mark what is left out of the lists that remain, so that none is taken for a shorter one."""
    remaining = {leaf.steps[:depth] for leaf in kept for depth in range(1, len(leaf.steps) + 1)}
    lists = {(steps[:-1], steps[-1][0]) for steps in remaining if steps[-1][0] in (list, tuple)}
    gaps = {}
    for at, (steps, _) in dropped.items():
        depth = next((n for n in range(len(steps)) if steps[: n + 1] not in remaining), None)
        if depth is not None and (steps[:depth], steps[depth][0]) in lists:
            gaps[at] = Leaf(steps[: depth + 1], GAP)
    return gaps


def _new_names(old: Names, rename: Renaming, url: str) -> dict[int, str | None]:
    if callable(rename):
        new = (_checked(rename(name)) for name in old.names)
        return {at: name for at, name in enumerate(new) if name != old.names[at]}
    if not isinstance(rename, Mapping):
        raise errors.InvalidArgumentError(
            "rename must map stored names to new ones, or be a function"
        )
    moved: dict[int, str | None] = {}
    unmatched = []
    for stem in sorted(_strings(rename), key=len):  # The longest that matches has the last word.
        hits, target = old.under(stem), _checked(rename[stem])
        unmatched += [stem] * (not hits)
        for at, rest in hits:
            moved[at] = None if target is None else _joined(keys.short_name(target), stem, rest)
    old.refuse_unmatched(unmatched, "rename", repr(url))
    return moved


def _checked(name: Any) -> str | None:
    if not isinstance(name, str | None):
        raise errors.InvalidArgumentError(
            f"rename: a new name must be a string, or None to drop it, not {name!r}"
        )
    return name


def _joined(target: str, stem: str, rest: str) -> str:
    if not rest:
        return target
    if stem[-1:] not in ("", "/", "."):  # Then `rest` starts with the separator.
        stem, rest = rest[0], rest[1:]
    separator = "" if target[-1:] in ("", "/", ".") else stem[-1:] or "/"
    return target + separator + rest


def _moved(leaf: Leaf, name: str, flat: bool) -> Leaf:
    """Give a leaf a new name. Containers on the parts of its path that stay keep their types."""
    if flat:
        return Leaf(((dict, name),), leaf.node)
    head, parts, tail = list(leaf.steps), name.split("/"), list[skeletons.Step]()
    while head and (last := str(head[-1][1]).split("/")) == parts[-len(last) :]:
        tail.insert(0, head.pop())
        del parts[-len(last) :]
    same = 0
    while same < min(len(head), len(parts)) and str(head[same][1]) == parts[same]:
        same += 1
    return Leaf((*head[:same], *((dict, part) for part in parts[same:]), *tail), leaf.node)
