"""Claiming the port, before the model loads."""

import ipaddress
import socket

from weight_mapping.errors import ConfigError


def claim(host: str, port: int) -> socket.socket:
    """Bound but not listening, so that nobody takes the server for ready."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        claimed = socket.socket(family, kind, protocol)
        try:
            claimed.bind(address)  # Without SO_REUSEADDR, with which a second server could bind too.
        except OSError:
            allow_reuse(claimed)
            claimed.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"Cannot listen on {host}:{port}: {reason}. See --host and --port.") from None
    return claimed


def allow_reuse(claimed: socket.socket) -> None:
    """So that a restart need not wait for the last run's connections to expire."""
    claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)


def is_loopback(claimed: socket.socket) -> bool:
    return ipaddress.ip_address(claimed.getsockname()[0]).is_loopback


def url_of(claimed: socket.socket) -> str:
    host, port, *_ = claimed.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
