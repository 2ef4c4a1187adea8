"""Runs a command, and converts its outcome to a message and an exit status."""

import os
import sys
from collections.abc import Callable

from reid_core import log
from reid_core.errors import InputError, ReportedError

_SIGINT_STATUS = 130  # The shell's exit status for a signal is 128 plus its number.
_SIGPIPE_STATUS = 141


def run_command(command: Callable[[], object]) -> int:
    """Runs `command` with logging enabled, and prints a user-facing error without a traceback.

    Returns:
        The exit status: 0 for success, 1 for a stopped run, 2 for invalid input, 130 for an
        interruption, or 141 for a closed pipe.
    """
    log.show()
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return _SIGPIPE_STATUS
    except (ReportedError, OSError) as error:
        reported = error if isinstance(error, ReportedError) else InputError(error)
        print(f"error: {reported}", file=sys.stderr)
        return reported.exit_status
    except KeyboardInterrupt:
        return _SIGINT_STATUS
    return 0
