"""Where `fit` and translation plug into the loop."""

from collections.abc import Callable
from typing import Any

from purefit.data.feed import Item
from purefit.data.source import Position
from purefit.loop import history
from purefit.tree import Tree

Step = Callable[[Tree, Any], tuple[Tree, Any]]


class Supervisor:
    """What happens around each step, inside the run's checkpoints. `fit` replaces it with one of epochs."""

    finished = False  # ends the run
    best_step: int | None = None  # whose checkpoint is never removed
    save_now = False  # asks for a checkpoint of the step just taken
    settled = True  # false while `state_dict` is ahead of the last step that `advance` returned

    def begin(self, state: Tree, done: int, saved: Any) -> None:
        """`saved` is the `state_dict` that was stored with the checkpoint, on a resume."""

    def before_batch(self) -> None:
        """The next batch is about to be read."""

    def advance(self, step: Step, state: Tree, item: Item, number: int) -> tuple[Tree, Any, Any]:
        """Take step `number`. Gives the state, the logs, and `None` or a function for a history row."""
        state, logs = step(state, item.batch)
        return state, logs, lambda: {**history.scalars(logs), "step": number}

    def hurry(self, state: Tree, done: int, most: float) -> tuple[Tree, list[bool], Position] | None:
        """Perhaps take up to `most` steps unseen. Gives the state, their `nonfinite` flags, and the place."""
        return None

    def state_dict(self) -> Any:
        return None
