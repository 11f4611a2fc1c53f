"""The shared hooks that a run's settings ask for: its loggers, its curves and early stopping."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import purefit as pf
from purefit.errors import ConfigError, MissingExtraError
from purefit.translation.config import TrainConfig

CURVES = "curves.png"
_PLOTTED = ("step", "loss", "val_loss", "learning_rate", "val_bleu", "val_forced_bleu")
_LOG_EVERY = 50  # steps, as the trackers' own default


def loggers(config: TrainConfig, folder: Path) -> list[pf.hooks.Hook]:
    name, settings = folder.resolve().name, dataclasses.asdict(config)
    settings |= settings.pop("model")
    makers: dict[str, Callable[[], pf.hooks.Hook]] = {
        "tensorboard": lambda: pf.hooks.tensorboard(folder / "tensorboard", every=_LOG_EVERY),
        "csv": lambda: pf.hooks.csv_log(folder / "history.csv"),
        "wandb": lambda: pf.hooks.wandb(every=_LOG_EVERY, name=name, config=settings, dir=folder),
        "mlflow": lambda: pf.hooks.mlflow(every=_LOG_EVERY, name=name, params=settings),
    }
    return [make() for logger, make in makers.items() if logger in config.loggers]


def early_stopping(
    config: TrainConfig, say: Callable[[str], None], *, validates: bool
) -> list[pf.hooks.Hook]:
    if config.patience is None:
        return []
    if not validates:
        raise ConfigError("patience counts validations, so it needs a validation corpus; pass --valid")
    monitor = f"val_{config.stop_on}"
    shared = pf.hooks.early_stopping(monitor, config.patience, mode="max" if monitor == "val_bleu" else "min")
    start = 0

    def hook(event: pf.hooks.Event) -> pf.hooks.Stop | None:
        nonlocal start
        if isinstance(event, pf.hooks.RunStart):
            start = event.step
        is_over = isinstance(event, pf.hooks.RunEnd) and all(row["step"] <= start for row in event.history)
        if is_over and start < config.steps:  # this start took no step
            say("the run has stopped early; to train its model further, start another with --init-from")
        if shared(event) is None:
            return None
        say(f"stopping early: {monitor} has not improved in {config.patience} validations")
        return pf.hooks.Stop()

    return [pf.hooks.PerEpoch(hook)]


def curves(folder: Path, report: Callable[[str], None]) -> list[pf.hooks.Hook]:
    """A hook that draws each step's loss and each validation, if matplotlib is there."""

    def rows(epochs: Sequence[dict[str, float]]) -> list[dict[str, float]]:
        steps = pf.read_history(folder) if (folder / "history.jsonl").exists() else []
        if not steps or steps[-1]["step"] < epochs[-1]["step"]:  # the file lags behind the hooks
            steps.append(epochs[-1])
        return [{name: row[name] for name in _PLOTTED if name in row} for row in steps]

    try:
        return [pf.hooks.plot(folder / CURVES, rows)]
    except MissingExtraError as error:
        report(f"no {CURVES} is drawn: {error}")
        return []
