"""User-facing errors. Commands print them without a traceback."""

from typing import Self

from reid_core.text import escape_control_characters


class ReportedError(Exception):
    """The base class of user-facing errors.

    Each argument is one line of the message. Control characters are escaped, so that a newline in a
    file name cannot forge a line.
    """

    exit_status = 1

    def __str__(self) -> str:
        return "\n".join(escape_control_characters(str(line)) for line in self.args)

    def add_prefix(self, prefix: str) -> Self:
        """Returns the same error, with `prefix` before its first line."""
        return type(self)(f"{prefix}{self.args[0]}", *self.args[1:])


class InputError(ReportedError, ValueError):
    """An invalid file, directory or setting. It is a `ValueError`, and commands exit with 2."""

    exit_status = 2


class TrainingStopped(ReportedError, RuntimeError):
    """A run that stopped early. Its last valid checkpoint is kept, and commands exit with 1."""


def require(condition: object, *message_lines: str) -> None:
    """Raises an `InputError` with `message_lines` if `condition` is false."""
    if not condition:
        raise InputError(*message_lines)
