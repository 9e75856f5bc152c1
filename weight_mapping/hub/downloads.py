"""Requests to the Hugging Face hub: keeping a cached repository current, and explaining refusals."""

import functools
import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from weight_mapping import parallel, progress
from weight_mapping.errors import CheckpointError

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_RETRIED = (429, 500, 502, 503, 504)
_ATTEMPTS = 4
_LONGEST_WAIT = 60
_TIMEOUT = 10
_TIMEOUT_WITH_CACHE = 3
_PAUSE_AFTER_TIMEOUT = 60
_log = logging.getLogger("tpu_models")
_timed_out: dict[str, float] = {}
"""When each endpoint last failed to answer in time. One load asks several times, and should wait once."""


class HubError(CheckpointError):
    """The hub refused a request, or gave no answer."""


@dataclass(frozen=True)
class Listing:
    """The files of one commit, with their sizes where the hub gives them."""

    repo: str
    commit: str
    sizes: Mapping[str, int]

    def get(self, name: str) -> Path:
        """One small file, from the cache if it is there."""
        return _download(self.repo, name, self.commit)


def listing(repo: str, revision: str | None, *, patient: bool = True) -> Listing:
    import huggingface_hub

    timeout = _TIMEOUT if patient else _TIMEOUT_WITH_CACHE
    info = request(
        repo,
        revision,
        lambda: huggingface_hub.model_info(repo, revision=revision, timeout=timeout, files_metadata=True),
        attempts=_ATTEMPTS if patient else 1,
    )
    return Listing(repo, str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()})


def snapshot(
    repo: str,
    revision: str | None,
    config: str,
    choose: Callable[[Listing], Sequence[str]],
    has_weights: Callable[[Path], bool],
    *,
    weights: bool = True,
) -> Path:
    """The cache's folder for the newest commit of a revision, with the files that `choose` names.

    If the hub fails, the commit that was cached before serves. `config` is a file that every commit has.
    """
    import huggingface_hub
    from huggingface_hub import constants

    found = request(
        repo, revision, lambda: huggingface_hub.try_to_load_from_cache(repo, config, revision=revision)
    )
    old = Path(found).parent if isinstance(found, str) else None
    old_is_whole = old is not None and has_weights(old)
    fallback = old if old_is_whole or not weights else None
    began = time.monotonic()
    paused = began < _timed_out.get(constants.ENDPOINT, -_PAUSE_AFTER_TIMEOUT) + _PAUSE_AFTER_TIMEOUT
    if fallback and (constants.HF_HUB_OFFLINE or paused):
        return fallback
    files = None
    try:
        files = listing(repo, revision, patient=fallback is None)
        wanted = choose(files)
        path = files.get(config).parent  # One file first, so that a refusal comes before any progress bar.
        _download_all(files, [name for name in wanted if not (path / name).exists()])
        # This request makes the cache's name for the revision point to the new commit, for use offline.
        if path != old and not _COMMIT.fullmatch(revision or "") and (has_weights(path) or not old_is_whole):
            _download(repo, config, revision)
    except HubError as error:
        if fallback is None:
            raise
        if files is None and time.monotonic() - began >= _TIMEOUT_WITH_CACHE:
            _timed_out[constants.ENDPOINT] = time.monotonic()
        reason = "The hub gave no answer." if files is None and _response_of(error) is None else str(error)
        _warn_once(f"Using the cached commit {fallback.name[:7]} of {repo}, which may be outdated. {reason}")
        return fallback
    return path


def request(repo: str, revision: str | None, send: Callable[[], T], attempts: int = _ATTEMPTS) -> T:
    """Call the hub's client, and again after a wait if the hub is busy."""
    attempt = 0
    while True:
        attempt += 1
        try:
            return send()
        except CheckpointError:
            raise
        except Exception as error:  # The hub's HTTP client, and so the type of its errors, varies by release.
            response = _response_of(error)
            status = getattr(response, "status_code", None)
            wait = _wait(response, attempt) if status in _RETRIED else None
            if wait is None or wait > _LONGEST_WAIT or attempt >= attempts:
                raise HubError(_explanation(repo, revision, error, status, wait)) from error
        _log.warning(f"The Hugging Face hub answered {status} for {repo}. Trying again in {wait} s.")
        time.sleep(wait)


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning(message)


def _response_of(error: BaseException | None) -> Any:
    """The hub's answer. The client wraps some of them in an error that blames the connection."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _wait(response: Any, attempt: int) -> int:
    """Seconds, as the hub asks in either of two headers, or else twice as many each time."""
    asked = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", ""))
    asked = asked or re.search(r"\br=0\s*;\s*t=(\d+)", response.headers.get("RateLimit", ""))
    return int(asked[1]) if asked else 2 ** (attempt - 1)


def _explanation(repo: str, revision: str | None, error: Exception, status: Any, wait: int | None) -> str:
    from huggingface_hub import errors

    login = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then {login}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}. Give a branch, tag or commit."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repo} is neither a folder here nor a model on the Hugging Face hub"
            f"{' that you may see (401)' if status == 401 else ''}. Check the spelling; for a private model "
            f"or an expired token, {login}."
        )
    if status == 401:
        return (
            f"The Hugging Face hub did not accept your token for {repo} (401). The token is invalid or has "
            f"expired: {login}."
        )
    if status == 403:
        return (
            f"The Hugging Face hub denied access to {repo} (403). Your token lacks the permission to read "
            f"it: check its settings at https://huggingface.co/settings/tokens, then {login}."
        )
    if status == 429:
        return (
            f"The Hugging Face hub's rate limit is reached (429), so {repo} was not fetched. Try again in "
            f"{max(wait or 0, 60)} s. Users who log in have a higher limit: {login}."
        )
    if status in _RETRIED:
        return f"The Hugging Face hub is failing ({status}), so {repo} was not fetched. Try again later."
    reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    return (
        f"{repo} is not a folder here, and it could not be fetched from the Hugging Face hub: {reason}. "
        "Check the name, the network and the free disk space."
    )


def _download_all(files: Listing, names: Sequence[str]) -> None:
    if not names:
        return
    total = sum(files.sizes.get(name, 0) for name in names)
    with progress.bar(f"Downloading {files.repo}", total or None) as advance:
        list(parallel.ahead(lambda name: _download(files.repo, name, files.commit, advance), names, 8))


def _download(
    repo: str, name: str, revision: str | None, advance: Callable[[int], None] | None = None
) -> Path:
    import huggingface_hub
    from tqdm import tqdm

    class Forwarding(tqdm):
        """Takes the place of the client's own bars, and draws nothing."""

        def __init__(self, *_: Any, initial: int = 0, **options: Any) -> None:
            super().__init__(total=options.get("total"), disable=True)
            self.update(initial)

        def update(self, size: Any = 1) -> None:
            if advance is not None:
                advance(size)

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Without these two methods, the client would count bytes on the wire in a second bar."""

        set_transfer_postfix_str = update_transfer

    def send() -> str:
        return huggingface_hub.hf_hub_download(repo, name, revision=revision, tqdm_class=Forwarding)

    return Path(request(repo, revision, send))
