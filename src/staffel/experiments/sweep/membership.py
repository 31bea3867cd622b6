"""Matches what a command asks for with the runs that the sweep has, and refuses to mix unlike runs."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

from staffel.errors import InputError
from staffel.experiments.sweep.entries import Entry, check_count, key_of
from staffel.experiments.sweep.messages import Messages
from staffel.experiments.sweep.naming import run_name
from staffel.experiments.sweep.spec_keys import LoadedKeys, is_operational, load_keys, settled_start
from staffel.run.sweep import Member, Sweep, Turn
from staffel.spec.findings import key_prefixes
from staffel.spec.loading.text_files import truncated


@dataclass(frozen=True)
class Wanted:
    """A member that the command asks for, with its overrides and keys as they are now."""

    member: Member
    overrides: list[str]  # Unlike the member's, these may hold secrets.
    keys: LoadedKeys


def match(sweep: Sweep, entries: Sequence[Entry], fixed: Sequence[str], *, dry_run: bool) -> tuple[Sweep, list[Wanted]]:
    """Return the record with the new members, and a member for each entry. Equal entries get the same one."""
    check_count(len(entries))
    swept = list(dict.fromkeys([*sweep.swept_keys, *(key_of(text) for entry in entries for text in entry.overrides)]))
    if own := next((key for key in ("name", "run_dir") if key in swept), None):
        raise InputError(f"{own} cannot be swept, since the sweep names its runs. Choose their place with --dir.")
    # One value of a key that the sweep varies asks for one more point, and is no change to the other runs.
    single = [text for text in fixed if key_of(text) in swept]
    entries = [_with_defaults(entry, single) for entry in entries]
    common = [text for text in fixed if text not in single]
    if not any(key.startswith("init_from") for key in swept) and "init_from.step" not in map(key_of, common):
        earlier = next((run for run in map(sweep.run, sweep.members) if run.last_submission()), None)
        common += settled_start(sweep.spec_file, [*common, *(entries[0].overrides if entries else ())], earlier)
    matcher = _Matcher(dataclasses.replace(sweep, swept_keys=swept), common)
    loaded = matcher.load(entries, dry_run=dry_run)
    matcher.reload_members(dry_run=dry_run)
    wanted = [matcher.find_or_add(entry, keys) for entry, keys in zip(entries, loaded, strict=True)]
    check_count(len(matcher.members))
    return dataclasses.replace(matcher.sweep, members=list(matcher.members.values())), wanted


class _Matcher:
    def __init__(self, sweep: Sweep, fixed: list[str]) -> None:
        self.sweep, self._fixed = sweep, fixed
        self.members = {member.name: member for member in sweep.members}
        self._names_by_fingerprint: dict[str, str] = {}
        self._wanted: dict[str, Wanted] = {}
        self._loaded: dict[tuple[str, ...], LoadedKeys] = {}

    def load(self, entries: Sequence[Entry], *, dry_run: bool) -> list[LoadedKeys]:
        errors, loaded = Messages(), []
        for entry in entries:
            try:
                loaded.append(keys := self._load(entry.overrides, dry_run))
                if secret := next((text for text in entry.overrides if _is_secret(text, keys)), None):
                    raise InputError(f"{key_of(secret)} holds a secret, which a run's name would show. Do not vary it.")
            except InputError as error:
                errors.add_error(run_name(entry, self.sweep.swept_keys, lambda _: False), placed(error, entry))
        errors.refuse_if_any(len(entries))
        return loaded

    def reload_members(self, *, dry_run: bool) -> None:
        """Load each member with today's file and fixed overrides, and refuse if that gives another run."""
        changes = Messages()
        for member in self.sweep.members:
            turn = Turn.newest(self.sweep.run(member))
            own = [text for text in member.overrides if key_of(text) in self.sweep.swept_keys]
            try:
                keys = self._load(own, dry_run)
            except InputError as error:
                changes.add(member.name, [f"  {line}" for line in str(error).splitlines() if turn])
                continue
            found = keys.changes_since(turn.keys) if turn else {}
            changes.add(member.name, [f"  {text}" for key, text in found.items() if not is_operational(key)])
            self._names_by_fingerprint.setdefault(keys.fingerprint, member.name)
        if lines := changes.lines(len(self.sweep.members)):
            raise InputError(
                "\n".join([f"The runs in {self.sweep.path} were made from another spec, or other overrides:", *lines])
                + "\nFor a new sweep, use another --dir. To add runs to this one, give both values, as key=old,new. "
                "To continue its runs as they are, name its directory in place of the spec."
            )

    def find_or_add(self, entry: Entry, keys: LoadedKeys) -> Wanted:
        overrides = [*self._fixed, *entry.overrides]
        name = self._names_by_fingerprint.get(keys.fingerprint)
        if name is None:
            name = self._names_by_fingerprint[keys.fingerprint] = self._new_name(entry)
        if name in self._wanted:
            return self._wanted[name]
        if name not in self.members or not self.sweep.run(name).last_submission():
            self.members[name] = Member(name, [text for text in overrides if not _is_secret(text, keys)])
        return self._wanted.setdefault(name, Wanted(self.members[name], overrides, keys))

    def _new_name(self, entry: Entry) -> str:
        name = run_name(entry, self.sweep.swept_keys, self._is_taken)
        if entry.name and not entry.unnamed and name != entry.name:
            if entry.name in self.members and not self.sweep.run(entry.name).last_submission():
                return entry.name
            advice = "Give the entry another name, or use another --dir."
            raise InputError(f"{self.sweep.path / entry.name} exists, and is not the run that is asked for. {advice}")
        return name

    def _is_taken(self, name: str) -> bool:
        return name in self.members or name == "sweep.json" or os.path.lexists(self.sweep.path / name)

    def _load(self, own: Sequence[str], dry_run: bool) -> LoadedKeys:
        if tuple(own) not in self._loaded:
            self._loaded[tuple(own)] = load_keys(self.sweep.spec_file, [*self._fixed, *own], dry_run=dry_run)
        return self._loaded[tuple(own)]


def placed(error: InputError, entry: Entry) -> InputError:
    """Return the error with the file and line of an entry's key, where it blames the command line for that key."""
    lines = []
    for line in str(error).splitlines():
        place, _, text = line.partition(": ")
        keys = (key for key in entry.places if any(truncated(part) in text for part in _telling_parts(key)))
        key = next(keys, None) if place == "command line" else None
        lines.append(f"{entry.places[key]}: {text}" if key else line)
    return InputError("\n".join(lines))


def _telling_parts(key: str) -> list[str]:
    """Return how a message may name the key: whole, or up to the part that is not a key."""
    return [key, *(f"{prefix} is not a key" for prefix in key_prefixes(key))]


def _with_defaults(entry: Entry, defaults: Sequence[str]) -> Entry:
    own = set(map(key_of, entry.overrides))
    missing = [text for text in defaults if key_of(text) not in own]
    return dataclasses.replace(entry, overrides=[*missing, *entry.overrides])


def _is_secret(override: str, keys: LoadedKeys) -> bool:
    key = key_of(override)
    return any(key in key_prefixes(secret) or secret in key_prefixes(key) for secret in keys.secret_keys)
