"""What a run's logs say from now on, through its attempts, jobs and submissions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from staffel.report.logs.excerpts import Excerpt, Sources, Wanted, ordinary, shortened, sources_of, tracebacks_of
from staffel.report.logs.tracebacks import Fold, Lines, Splitter, fold
from staffel.run.directory import Run
from staffel.run.events import AttemptStarted, Failure
from staffel.run.journal import Follower
from staffel.run.state import RunState

# The other ranks fail a moment after the first.
_SETTLING_ROUNDS = 3
# Its log comes on show only at its end.
_CULPRITS_LINES = 200


@dataclass(frozen=True)
class News:
    sources: Sources
    what: Path | Fold
    lines: Lines
    is_traceback: bool = False  # One without lines was shown before, for other ranks.


class Following:
    """Only the logs on show are polled. The hundreds of others are searched when something has gone wrong."""

    def __init__(self, run: Run, wanted: Wanted) -> None:
        """Make it before reading the logs' ends, so that no line falls in between."""
        self._run, self._wanted = run, wanted
        state = run.state()
        self._known_events = len(state.events)
        self._sources = sources = sources_of(run, wanted, state)
        paths = (*sources.files, *map(sources.log, sources.shown))
        self._followers = {path: Follower(path, from_end=True) for path in paths}
        self._splitters: dict[int, Splitter] = {}
        self._told: dict[Lines, set[int]] = {}
        self._search_in: int | None = None

    def note_shown(self, shown: Excerpt) -> None:
        self._told = {each.shape: set(each.ranks) for each in shown.tracebacks}
        for path in shown.tails.keys() - self._followers.keys():
            self._followers[path] = Follower(path, from_end=True)

    def news(self, *, is_last: bool = False) -> Iterator[News]:
        state = self._run.state()
        new, self._known_events = RunState(state.events[self._known_events :]), len(state.events)
        # An attempt can begin and end between two calls.
        begun = [] if self._wanted.attempt else [start.attempt for start in new.all(AttemptStarted)]
        newest = sources_of(self._run, self._wanted, state)
        for attempt in sorted({self._sources.attempt, *begun} - {0}):
            if attempt < newest.attempt or not newest.attempt:
                yield from self._of(sources_of(self._run, replace(self._wanted, attempt=attempt), state), is_over=True)
        if new.of_attempt(newest.attempt).has(Failure):
            self._search_in = 0
        yield from self._of(newest, is_over=is_last)

    def _of(self, sources: Sources, *, is_over: bool) -> Iterator[News]:
        if sources.attempt != self._sources.attempt:
            self._splitters, self._told = {}, {}
        self._sources = sources
        for path in sources.files:
            if lines := self._new_lines(path, is_over):
                yield News(sources, path, tuple(lines))
        texts = [(rank, self._of_rank(rank, is_over)) for rank in sources.shown]
        yield from (News(sources, each, each.lines) for each in fold(texts, sources.hosts))
        if is_over or self._search_in == 0:
            self._search_in = None
            yield from self._tracebacks()
        elif self._search_in:
            self._search_in -= 1

    def _of_rank(self, rank: int, is_over: bool) -> list[str]:
        is_culprit = rank and self._wanted.is_overview and self._sources.log(rank) not in self._followers
        lines = self._new_lines(self._sources.log(rank), is_over)[-_CULPRITS_LINES if is_culprit else 0 :]
        if not self._sources.folds:
            return lines
        pieces = list(self._splitters.setdefault(rank, Splitter()).pieces(lines))
        if self._search_in is None and any(isinstance(piece, list) for piece in pieces):
            self._search_in = _SETTLING_ROUNDS
        return ordinary(pieces)

    def _new_lines(self, path: Path, is_last: bool) -> list[str]:
        return shortened(self._followers.setdefault(path, Follower(path)).new_lines(is_last=is_last))

    def _tracebacks(self) -> Iterator[News]:
        for each in tracebacks_of(self._sources):
            told = self._told.setdefault(each.shape, set())
            if not told.issuperset(each.ranks):
                yield News(self._sources, each, () if told else each.lines, is_traceback=True)
                told.update(each.ranks)
