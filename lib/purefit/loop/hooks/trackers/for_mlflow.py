"""MLflow."""

import json
import os
import re
import time
import warnings
from collections.abc import Mapping
from typing import Any

from purefit.errors import import_extra
from purefit.loop.hooks.events import Hook, Row
from purefit.loop.hooks.trackers import values
from purefit.loop.hooks.trackers.tracker import Tracker
from purefit.losses import free_name


def mlflow(
    experiment: str | None = None,
    *,
    every: int | None = 50,
    tracking_uri: str | os.PathLike[str] | None = None,
    name: str | None = None,
    params: Mapping[str, Any] | None = None,
    tags: Mapping[str, Any] | None = None,
) -> Hook:
    """Log each epoch's row and samples to MLflow, by step. Needs the `mlflow` extra.

    A resumed run goes on in the same MLflow run, and repeats no step. Inside `mlflow.start_run`, the hook
    logs to that run and leaves it open.

    Args:
        experiment: It is made if need be. By default, the one that MLflow itself would choose.
        every: Also log the step's own logs every so many steps, as `batch/loss` and so on.
        tracking_uri: By default, MLflow's own setting.
        name: The run's.
        params: Recorded with the run. MLflow never changes one, so a resumed run adds only new names.
        tags: Set on the run.
    """
    uri = None if tracking_uri is None else os.fspath(tracking_uri)
    return MLflow(experiment, uri, name, params or {}, tags or {}, every)


class MLflow(Tracker):
    def __init__(
        self,
        experiment: str | None,
        uri: str | None,
        name: str | None,
        params: Mapping[str, Any],
        tags: Mapping[str, Any],
        every: int | None,
    ) -> None:
        super().__init__(every)
        self._mlflow = import_extra("mlflow", "mlflow")
        self._experiment, self._uri, self._name, self._params, self._tags = (
            experiment,
            uri,
            name,
            params,
            tags,
        )

    def open(self, run_id: str | None, step: int) -> str:
        library = self._mlflow
        self._client = client = library.MlflowClient(self._uri)
        active = None if self._uri not in (None, library.get_tracking_uri()) else library.active_run()
        self._is_ours = active is None
        run = client.get_run(active.info.run_id) if active else self._earlier(run_id) or self._new()
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        client.log_batch(
            self._id,
            params=[
                library.entities.Param(name, str(x))
                for name, x in _renamed(self._params).items()
                if name not in run.data.params
            ],
            tags=[library.entities.RunTag(name, str(x)) for name, x in _renamed(self._tags).items()],
        )
        # By name, since a kill may have come between two values of one step.
        self._last = {
            name: max(one.step for one in client.get_metric_history(self._id, name))
            for name in run.data.metrics
        }
        if self._id != run_id and (last := self._last.get("loss", 0)) > step:
            warnings.warn(f"the MLflow run {self._id} has steps up to {last:,}, which are kept", stacklevel=1)
        return self._id

    def _earlier(self, run_id: str | None) -> Any:
        """`None` if this store does not have it, or it was deleted. A new run then gets the whole history."""
        try:
            run = run_id and self._client.get_run(run_id)
        except self._mlflow.exceptions.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _new(self) -> Any:
        # `mlflow.set_experiment` leaves its choice in the environment.
        number = os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        if name := self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            found = self._client.get_experiment_by_name(name)
            number = found.experiment_id if found else self._client.create_experiment(name)
        return self._client.create_run(number, run_name=self._name)

    def write(self, step: int, numbers: Row, samples: dict[str, Any]) -> None:
        # Files go first, and one that is written again replaces itself.
        for name, x in _renamed(samples).items():
            file = f"samples/{name}/step-{step:08d}"
            if (picture := values.as_picture(x)) is not None:
                self._client.log_image(self._id, picture, f"{file}.png")
            elif isinstance(x, str):
                self._client.log_text(self._id, x, f"{file}.txt")
            else:
                self._client.log_text(self._id, json.dumps(values.as_plain(x), default=repr), f"{file}.json")
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        new = [metric(k, x, now, step) for k, x in _renamed(numbers).items() if step > self._last.get(k, 0)]
        if new:
            self._client.log_batch(self._id, new)

    def close(self, error: BaseException | None) -> None:
        if self._is_ours:
            status = "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"
            self._client.set_terminated(self._id, status)


def _renamed(named: Mapping[str, Any]) -> dict[str, Any]:
    """MLflow makes a path of each name, and refuses most punctuation. A name that it takes stays as it is."""
    renamed: dict[str, Any] = {}
    for name, x in named.items():
        parts = (re.sub(r"[^\w.\- ]|^\.+|^$", "_", part) for part in name.split("/"))
        renamed[name if (safe := "/".join(parts)) == name else free_name(safe, {*named, *renamed})] = x
    return renamed
