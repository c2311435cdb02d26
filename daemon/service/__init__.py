"""Runs the daemon as a launchd job."""


class ServiceError(Exception):
    """The message says what went wrong and, where it can, what to do."""
