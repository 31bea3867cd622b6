"""Follows a run's logs from now on, through its attempts, jobs and submissions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from staffel.report.logs.excerpts import (
    Excerpt,
    LogSelection,
    LogSources,
    find_sources,
    find_tracebacks,
    shortened,
    without_tracebacks,
)
from staffel.report.logs.tracebacks import Lines, RankGroup, TracebackSplitter, group_alike
from staffel.run.directory import Run
from staffel.run.events import AttemptStarted, Failure
from staffel.run.files.journal import Follower
from staffel.run.state import RunState

# The search for tracebacks waits this many polls, since the other ranks fail a moment after the first.
_SETTLING_POLLS = 3
# The log of the rank where a failure began is shown only after the failure, and so is cut to this many last lines.
_CULPRITS_LINES = 200


@dataclass(frozen=True)
class NewLines:
    sources: LogSources
    what: Path | RankGroup
    lines: Lines
    is_traceback: bool = False  # A traceback without lines was shown before, for other ranks.


class LogFollower:
    """Polls the logs that are shown. The other ranks' logs are searched for tracebacks only on a failure or an end."""

    def __init__(self, run: Run, selection: LogSelection) -> None:
        """Start at the logs' ends. Call this before reading an excerpt, so that no line falls in between."""
        self._run, self._selection = run, selection
        state = run.state()
        self._known_events = len(state.events)
        self._sources = sources = find_sources(run, selection, state)
        paths = (*sources.files, *map(sources.log, sources.shown))
        self._followers = {path: Follower(path, from_end=True) for path in paths}
        self._splitters: dict[int, TracebackSplitter] = {}
        self._shown_ranks: dict[Lines, set[int]] = {}
        self._polls_until_search: int | None = None

    def note_shown(self, shown: Excerpt) -> None:
        self._shown_ranks = {group.shape: set(group.ranks) for group in shown.tracebacks}
        for path in shown.tails.keys() - self._followers.keys():
            self._followers[path] = Follower(path, from_end=True)

    def poll(self, *, is_last: bool = False) -> Iterator[NewLines]:
        """Yield what the logs have gained since the call before."""
        state = self._run.state()
        new, self._known_events = RunState(state.events[self._known_events :]), len(state.events)
        # An attempt can begin and end between two calls.
        begun = [] if self._selection.attempt else [start.attempt for start in new.all(AttemptStarted)]
        newest = find_sources(self._run, self._selection, state)
        for attempt in sorted({self._sources.attempt, *begun} - {0}):
            if attempt < newest.attempt or not newest.attempt:
                yield from self._from_sources(
                    find_sources(self._run, replace(self._selection, attempt=attempt), state), is_over=True
                )
        if new.of_attempt(newest.attempt).has(Failure):
            self._polls_until_search = 0
        yield from self._from_sources(newest, is_over=is_last)

    def _from_sources(self, sources: LogSources, *, is_over: bool) -> Iterator[NewLines]:
        if sources.attempt != self._sources.attempt:
            self._splitters, self._shown_ranks = {}, {}
        self._sources = sources
        for path in sources.files:
            if lines := self._new_lines(path, is_over):
                yield NewLines(sources, path, tuple(lines))
        texts = [(rank, self._rank_lines(rank, is_over)) for rank in sources.shown]
        yield from (NewLines(sources, group, group.lines) for group in group_alike(texts, sources.hosts))
        if is_over or self._polls_until_search == 0:
            self._polls_until_search = None
            yield from self._tracebacks()
        elif self._polls_until_search:
            self._polls_until_search -= 1

    def _rank_lines(self, rank: int, is_over: bool) -> list[str]:
        is_culprit = rank and self._selection.is_overview and self._sources.log(rank) not in self._followers
        lines = self._new_lines(self._sources.log(rank), is_over)[-_CULPRITS_LINES if is_culprit else 0 :]
        if not self._sources.groups_tracebacks:
            return lines
        pieces = list(self._splitters.setdefault(rank, TracebackSplitter()).pieces(lines))
        if self._polls_until_search is None and any(isinstance(piece, list) for piece in pieces):
            self._polls_until_search = _SETTLING_POLLS
        return without_tracebacks(pieces)

    def _new_lines(self, path: Path, is_last: bool) -> list[str]:
        return shortened(self._followers.setdefault(path, Follower(path)).new_lines(is_last=is_last))

    def _tracebacks(self) -> Iterator[NewLines]:
        for group in find_tracebacks(self._sources):
            shown_ranks = self._shown_ranks.setdefault(group.shape, set())
            if not shown_ranks.issuperset(group.ranks):
                yield NewLines(self._sources, group, () if shown_ranks else group.lines, is_traceback=True)
                shown_ranks.update(group.ranks)
