"""Reads W&B's server and API key from `wandb login`'s files, without the client, since containers see no home."""

import configparser
import netrc
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from staffel.spec.schema.launch import LaunchSpec

KEY_VARIABLE = "WANDB_API_KEY"
MASK = "***"
# Both URLs are one server. `wandb login` 0.32 stores its key under the first, and 0.28 under the second.
_PUBLIC_SERVER, _PUBLIC_SERVER_BEFORE = "https://api.forge.coreweave.com", "https://api.wandb.ai"
_PUBLIC_SERVER_BY_PATH = "https://forge.coreweave.com/api/wandb"


def setting(spec: LaunchSpec, name: str) -> str | None:
    """Return an environment variable as the run's jobs see it, so that a login node uploads to the same place."""
    site = spec.site.env.get(name)
    value = spec.env.get(name, site.value if site else os.environ.get(name))
    return (os.environ.get(name) if value and "${node:" in value else value) or None


def server(spec: LaunchSpec) -> str:
    stored = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, UnicodeError):
        stored.read(_in_home(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb") / "settings")
    url = (setting(spec, "WANDB_BASE_URL") or stored.get("default", "base_url", fallback="")).rstrip("/")
    return _PUBLIC_SERVER if url in ("", _PUBLIC_SERVER_BY_PATH) else url


def canonical_server(url: str | None) -> str | None:
    """Return one name for all the addresses of a server, to store in a run."""
    return _PUBLIC_SERVER_BEFORE if url == _PUBLIC_SERVER else url


def api_key(spec: LaunchSpec) -> str | None:
    """Return the API key. Unlike the client, never take a .netrc's `default`, which is another service's password."""
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        return key
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        logins, url = netrc.netrc(_in_home(os.environ.get("NETRC") or "~/.netrc")).hosts, server(spec)
        aliases = (_PUBLIC_SERVER, _PUBLIC_SERVER_BEFORE) if canonical_server(url) == _PUBLIC_SERVER_BEFORE else ()
        hosts = [host for parts in map(urlsplit, (url, *aliases)) for host in (parts.netloc, parts.hostname)]
        return next((logins[host][2] for host in hosts if host in logins), None)
    return None


def can_log_in(spec: LaunchSpec) -> bool:
    return bool(api_key(spec) or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"))


def is_offline(mode: str | None) -> bool:
    return mode in ("offline", "dryrun")


def jobs_upload(spec: LaunchSpec) -> bool:
    """Return whether the run's jobs upload to W&B, rather than leave that to `staffel sync`."""
    is_wanted = spec.site.nodes_have_internet is not False if spec.wandb.from_job is None else spec.wandb.from_job
    return bool(spec.wandb.project and is_wanted and setting(spec, "WANDB_MODE") != "disabled")


def without_key(text: str, key: str | None) -> str:
    return text.replace(key.strip(), MASK) if key and key.strip() else text


def _in_home(path: str) -> Path:
    # Path.expanduser raises where a batch job's user has no home.
    return Path(os.path.expanduser(path))  # noqa: PTH111
