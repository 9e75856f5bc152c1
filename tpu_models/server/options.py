"""What the operator decides about a server."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from weight_mapping.errors import ConfigError


@dataclass(frozen=True)
class Options:
    names: Sequence[str]
    """Those that the model answers to."""
    api_key: str | None = field(default=None, repr=False)
    origins: Sequence[str] = ()
    media_folder: Path | None = None
    media_domains: Sequence[str] = ()
    max_body_bytes: int = 32 * 2**20
    max_images: int = 16
    max_queue: int = 1024
    """Sequences that may wait, beyond those that fit a step."""
    store_bytes: int = 256 * 2**20
    store_seconds: float = 3600
    """Of the responses that are kept for `previous_response_id`."""
    tag: str = ""
    """Hex digits that begin the id of each response, by which the front of replicas finds its store."""
    drain_seconds: int = 60
    step_timeout: float = 60
    """Seconds after which a step that has not ended fails `/health`."""
    access_log: bool = False

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise ConfigError("--api-key is empty. Leave it out for a server without a key.")
        if self.media_folder is not None and not self.media_folder.is_dir():
            raise ConfigError(f"--allowed-local-media-path {self.media_folder} is not a folder.")
        if wrong := [domain for domain in self.media_domains if not domain or set(domain) & set("/*, ")]:
            raise ConfigError(f"--allowed-media-domains takes one HOST or HOST:PORT, not {wrong[0]!r}.")
        if wrong := [origin for origin in self.origins if origin != "*" and origin.count("/") != 2]:
            raise ConfigError(f"--allowed-origins takes one such as http://localhost:3000, not {wrong[0]!r}.")
