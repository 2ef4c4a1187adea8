"""Imports and checks the optional dependencies, which have no wheels for some Python versions."""

import importlib.util
import os
import platform
from types import ModuleType

from reid_core.errors import require


def require_module(module_name: str, feature: str, install_target: str = ".") -> None:
    """Checks that a module with no wheel for Python 3.15 is installed, without importing it.

    Args:
        module_name: The top-level module, such as `onnxruntime`.
        feature: The feature that needs it, as the subject of the error message.
        install_target: The `pip install` argument that installs it on Python 3.12 to 3.14.

    Raises:
        InputError: If the module is not installed.
    """
    require(
        importlib.util.find_spec(module_name),
        f"{feature} needs {module_name}, which is not installed "
        f"for this Python {platform.python_version()}.",
        f"It is unavailable on Python 3.15. On 3.12 to 3.14, run: pip install '{install_target}'",
    )


def import_onnxruntime() -> ModuleType:
    """Imports onnxruntime with its telemetry disabled for this process and its children.

    This is the package's only import of it, because its official builds enable telemetry.
    Call it before importing a library that imports onnxruntime itself, such as BoxMOT.
    See "Disabling Telemetry" in the `Privacy.md` that onnxruntime installs.

    Returns:
        The `onnxruntime` module.

    Raises:
        InputError: If onnxruntime is not installed.
    """
    require_module("onnxruntime", "ONNX support", ".[onnx]")
    # Read once, at initialisation. It prevents the uploader, all events and the device ID.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = importlib.import_module("onnxruntime")

    # Suppresses non-essential events if other code initialised the library first.
    onnxruntime.disable_telemetry_events()
    return onnxruntime
