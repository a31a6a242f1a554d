"""Logs a bug that must not touch a request."""

import functools
import traceback

import structlog

log = structlog.get_logger()


def log_fault(activity: str, error: BaseException) -> None:
    """Say where it happened, but not the exception's own words, which may quote a key or a prompt."""
    frames = traceback.walk_tb(error.__traceback__)
    places = tuple(f"{frame.f_globals.get('__name__')}:{line}" for frame, line in frames)
    _log_once(activity, type(error).__name__, places)


@functools.lru_cache(maxsize=256)  # A bug that every request hits must not flood the log.
def _log_once(activity: str, kind: str, places: tuple[str, ...]) -> None:
    log.error("internal fault", activity=activity, error=kind, places=places)
