"""The interface of a built-in co-tenant."""

from typing import Any, Protocol

from numpy.typing import NDArray

from cotenant.gpu.device import Stream


class BuiltIn(Protocol):
    """A program whose step is launched repeatedly. Each step does ``units_per_step`` of what ``unit`` counts."""

    unit: str
    units_per_step: float

    def prepare(self, stream: Stream) -> None:
        """Do what cannot be captured, before a step is recorded on ``stream``."""
        return

    def enqueue(self, stream: Stream) -> None: ...

    def output(self) -> NDArray[Any]:
        """Return the last step's result, which is the same for every step."""
