"""The exception that is specific to gait recognition."""

from reid_core.errors import InputError


class UnusableWalk(InputError):
    """A walk is unreadable or does not show one whole person. Experiments skip and report it."""
