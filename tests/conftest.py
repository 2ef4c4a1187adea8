import os

import pytest

from reid_core import log

# Variables that change numerics, devices, threads, memory allocation or terminal output.
ISOLATED_PREFIXES = (
    *("JAX_", "XLA_", "PJRT_", "FLAX_", "NUMBA_", "MALLOC_", "TFDS_", "MPLBACKEND"),
    *("COLUMNS", "LINES", "FORCE_COLOR", "NO_COLOR", "TTY_", "PYTHON_COLORS"),
)


def remove_variables(prefixes):
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]


# At import time, because other conftest files import JAX, which reads its variables once.
remove_variables(ISOLATED_PREFIXES)
os.environ["JAX_PLATFORMS"] = "cpu"


def pytest_configure(config):
    """Only the long tests download models, so only they keep the caller's hub settings."""
    if config.option.markexpr == "not long":
        remove_variables(("HF_", "HUGGINGFACE_", "HUGGING_FACE_"))
        os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def enable_logging():
    """Displays the log as the commands do, so that `capsys` captures it."""
    log.show()
