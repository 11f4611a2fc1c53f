"""The loop: a fold of a step over batches, as an iterator."""

from collections.abc import Generator, Iterable, Sequence
from typing import Any

from purefit import distributed
from purefit._internal import shards
from purefit.checkpoint import Directory, run_folder
from purefit.checkpoint.journal import Journal
from purefit.data import Batches, kinds
from purefit.data.source import Position, Source
from purefit.errors import ConfigError, require_count, require_positive
from purefit.loop import leftovers, resuming
from purefit.loop.hook_runner import HookRunner
from purefit.loop.hooks.events import Hook
from purefit.loop.identity import trial_states
from purefit.loop.identity.comparison import Probe
from purefit.loop.runner import Runner
from purefit.loop.scanner import Scanner
from purefit.step import Step
from purefit.tree import Tree


def train(
    step: Step,
    state: Tree,
    batches: Iterable[Any] | Source,
    steps: int | None = None,
    run_dir: Directory | None = None,
    *,
    hooks: Sequence[Hook] = (),
    micro_batches: int | None = None,
    seed: int | None = None,
    start: int = 0,
    save_every: int | None = 500,
    save_minutes: float | None = None,
    keep: int = 3,
    config: dict[str, Any] | None = None,
    overwrite: bool = False,
    probe: bool | Probe = True,
    max_nonfinite: int | None = None,
    scan: bool = False,
    position: Position | None = None,
    parent: resuming.Parent | None = None,
) -> Generator[tuple[Tree, Any], None, None]:
    """Yield `(state, logs)` after each step. With a run folder it saves, and resumes when started again.

    A run that is already finished yields its last state and logs once, so the loop's variables end as they
    did the first time. With a run folder, leaving the loop by `break`, an error, Ctrl-C or SIGTERM saves the
    last step. Under `torchrun`, each rank starts from rank 0's state and gets its share of each batch.

    Args:
        step: `(state, batch) -> (state, logs)`.
        state: Any tree. Batches are sent to its device.
        batches: `pf.data.Batches`, a `DataLoader` or any iterable. One that ends early is started again.
        steps: The length of the whole run. By default it ends with `batches`.
        run_dir: The run's own folder. It is refused to a run with another step, seed, data or `config`.
        hooks: Functions of events; see `pf.hooks`. One with `state_dict` and `load_state_dict` is saved with
            the run, and one that is a context manager is entered for its length.
        micro_batches: Give an accumulating step lists of so many batches. An epoch's last may be shorter.
        seed: For the shuffling and augmentation of a loader or stream. By default, the key of `state`.
        start: How many of the run's steps `state` has already had, if it was restored by hand.
        save_every: Steps between checkpoints. The last step is always saved.
        save_minutes: Also save when so many minutes have passed without a checkpoint.
        keep: How many of the newest checkpoints stay.
        config: More JSON values that a resumed run must agree on.
        overwrite: Delete the run that `run_dir` holds, whichever it is, and start afresh.
        probe: At each start, try the step on the first batch and read through the data, to know the run by
            what it computes. With False, only settings are compared.
        max_nonfinite: This many steps in a row with a true `logs["nonfinite"]` raise `DivergedError`. By
            default 20 do, and so does more than one step in twenty over the run.
        scan: Take many small steps at once by `pf.scan`, and yield none of those. It needs arrays as data, a
            step with `log_sums`, `Epochs(log="epoch")`, and no hook that looks at batches.
        position: Where in the data `start` lies, if not so many steps from its beginning.
        parent: The saved run that this one is a fork of, as `fit(resume=folder)` passes it.
    """
    require_count(micro_batches=micro_batches, save_every=save_every, keep=keep, max_nonfinite=max_nonfinite)
    require_positive(save_minutes=save_minutes)
    run_folder.require_path(run_dir)
    if start < 0 or (steps is not None and steps < start):
        raise ConfigError(f"start must lie between 0 and steps ({steps}), and {start} does not")
    state = distributed.broadcast(state)
    if seed is None:
        keys = [one.key for one in trial_states.train_states(state)]
        if keys and start and not isinstance(batches, (Batches, Source, list, tuple)):
            raise ConfigError("with start, a loader or stream needs the run's seed=int(first_state.key)")
        seed = int(keys[0].flatten()[0]) if keys else 0
    source = kinds.of_batches(batches, seed)
    watching = HookRunner(hooks, steps)
    counts_epochs = watching.epochs is not None and watching.epochs.count is not None
    endless = steps is not None or counts_epochs or isinstance(batches, Batches)
    journal = (
        None if run_dir is None else Journal(run_dir, keep, overwrite=overwrite, sharded=shards.any_in(state))
    )
    if overwrite and journal is None:
        raise ConfigError("overwrite=True needs the run_dir to start afresh")
    reader = resuming.Reader(
        source, start, position, steps, None if endless else 1, micro_batches, marked=journal is not None
    )
    if probe is True:
        probe = Probe(step, steps or source.per_epoch, {"training": source})
    scanner = Scanner.of(source, micro_batches) if scan else None
    runner = Runner(step, reader, save_every, save_minutes, max_nonfinite, watching, scanner, journal)
    states = runner.run(state, config, probe or None, parent)
    if journal is not None:
        leftovers.register(states, journal.folder)
    return states
