"""How a worker gets its process going: on this Mac alone, or, in `split.py`, together with nodes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..catalog.catalog import ServedModel
from .memory.sizes import Sizes
from .processes.run import Exit
from .records import PartCard

if TYPE_CHECKING:
    from .worker import Worker


class LaunchStrategy:
    """One serves one worker. Of its state, it may set only `load`, the guessed `sizes` and `error`."""

    resume_seconds = 10  # how long a begun reply outlasts failed loads, as from a disk's loose cable

    def first_sizes(self, model: ServedModel) -> Sizes:
        return Sizes.guessed(model)

    async def run(self, worker: "Worker") -> Exit:
        return await worker.run_process()

    def after_refusal(self, worker: "Worker", changed: Callable[[], None]) -> None:
        """It may watch for the cause to go, then clear the failure and call `changed`."""

    def stop_watching(self) -> None: ...

    def parts(self, worker: "Worker") -> list[PartCard]:
        return []
