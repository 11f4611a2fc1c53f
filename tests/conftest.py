import os
from pathlib import Path

import hypothesis
import pytest
import torch

# Before anything imports the trackers: no test, and no process that a test starts, may reach their makers.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
os.environ |= {"ORT_DISABLE_TELEMETRY": "1"}
for name in (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_EXPERIMENT_ID",
    "MLFLOW_EXPERIMENT_NAME",
    "WANDB_RUN_ID",
    "WANDB_DIR",
):
    os.environ.pop(name, None)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _same_threads():
    """CTranslate2 sets the process's OpenMP threads, and later tests compare bits with new processes."""
    before = torch.get_num_threads()
    yield
    if torch.get_num_threads() != before:
        torch.set_num_threads(before)


@pytest.fixture(autouse=True, scope="session")
def _own_wandb_folders(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("wandb"))
    os.environ |= dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], folder)


@pytest.fixture(scope="session")
def corpora():
    if not os.environ.get("PUREFIT_DATA"):
        pytest.skip("set PUREFIT_DATA to the folder of real corpora; see docs/development.md")
    return Path(os.environ["PUREFIT_DATA"])


@pytest.fixture(autouse=True)
def _no_shared_limit(request):
    """Dynamo compiles one function for only eight kinds of arguments, and all steps share theirs."""
    yield
    if "torch_compile" in request.node.name or "compiled" in getattr(request.node, "fixturenames", ()):
        torch.compiler.reset()
