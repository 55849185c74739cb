"""What the logs of a rank's training have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from everyrank._rank.tap.call_log import CallLog
from everyrank._rank.tap.recorder import Recorder
from everyrank._rules.advice.observations import NotObserved


@dataclass(slots=True)
class Progress:
    passes: int = 0
    """Backward passes."""
    updates: int = 0
    """Calls of an optimizer's `step`."""
    steps: int = 0
    """As `updates`, but those with no backward pass between them count as one."""
    batches: int = 0
    reductions: int = 0
    """The updates after which the rank has reduced as many elements as the model has."""


class Observer(Protocol):
    recorder: Recorder
    calls: CallLog
    progress: Progress

    def emit(self, observation: object) -> None: ...

    def safely(self, action: Callable[..., Any], *args: Any) -> Any: ...


class Log:
    """It calls no method of the user's, and holds none of the user's objects once a hook has returned."""

    subject: ClassVar[str]
    """What goes unchecked if this log fails."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self._gaps: set[str] = set()

    def missed(self, reason: str) -> None:
        if reason not in self._gaps:
            self._gaps.add(reason)
            self.observer.emit(NotObserved(reason))

    def settle(self) -> None:
        """Sends what it has been holding back."""

    def stop(self) -> None:
        """Lets go of whatever it has put into torch, or holds for the moment."""
