"""Counting compilations."""

import contextlib

import jax.monitoring

_active = []


def _listen(event, duration, **details):
    if event == "/jax/core/compile/backend_compile_duration":
        for seen in _active:
            seen.append(details.get("fun_name"))


jax.monitoring.register_event_duration_secs_listener(_listen)


@contextlib.contextmanager
def compilations():
    """Yields a list that gets the name of each program compiled, or fetched from the persistent cache."""
    _active.append([])
    try:
        yield _active[-1]
    finally:
        _active.pop()
