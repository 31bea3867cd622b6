"""Finds W&B's server and API key where `wandb login` leaves them, without the client. A container sees no home."""

import configparser
import netrc
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from staffel.spec.schema import Spec

KEY_VARIABLE = "WANDB_API_KEY"
MASK = "***"
_PUBLIC_SERVER = "https://api.wandb.ai"


def setting(spec: Spec, name: str) -> str | None:
    """A variable as the run's jobs have it, so that a login node uploads to the same place."""
    site = spec.site.env.get(name)
    value = spec.env.get(name, site.value if site else os.environ.get(name))
    return (os.environ.get(name) if value and "${node:" in value else value) or None


def server(spec: Spec) -> str:
    stored = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, UnicodeError):
        stored.read(_in_home(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb") / "settings")
    return (setting(spec, "WANDB_BASE_URL") or stored.get("default", "base_url", fallback=_PUBLIC_SERVER)).rstrip("/")


def api_key(spec: Spec) -> str | None:
    if key := os.environ.get(KEY_VARIABLE):
        return key
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        logins, address = netrc.netrc(_in_home(os.environ.get("NETRC") or "~/.netrc")).hosts, urlsplit(server(spec))
        return next((logins[host][2] for host in (address.netloc, address.hostname) if host in logins), None)
    return None


def can_log_in(spec: Spec) -> bool:
    return bool(api_key(spec) or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"))


def is_offline(mode: str | None) -> bool:
    return mode in ("offline", "dryrun")


def jobs_upload(spec: Spec) -> bool:
    is_wanted = spec.site.nodes_have_internet is not False if spec.wandb.from_job is None else spec.wandb.from_job
    return bool(spec.wandb.project and is_wanted and setting(spec, "WANDB_MODE") != "disabled")


def without_key(text: str, key: str | None) -> str:
    return text.replace(key.strip(), MASK) if key and key.strip() else text


def _in_home(path: str) -> Path:
    # Path.expanduser raises where a batch job's user has no home.
    return Path(os.path.expanduser(path))  # noqa: PTH111
