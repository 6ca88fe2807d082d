"""Removal of logins and signatures from URLs, so that they are never stored or logged."""

import re
from pathlib import PurePosixPath

from treecensus.errors import InputError
from treecensus.io.store.checksums import compute_cache_key
from treecensus.runtime import get_credentials

_URL_PATTERN = re.compile(
    r"(?P<scheme>\w+://)(?:(?P<login>[^/]*)@)?(?P<host>[^/?]*)(?P<rest>.*)", re.S
)
_SIGNATURE_PATTERN = re.compile(
    r"(^|&)[\w-]*(sig|token|key|secret|password|credential|auth)[\w-]*=", re.I
)
# A path with one of these suffixes is a script, so only the query identifies the file.
_SCRIPT_SUFFIXES = ("", ".php", ".aspx", ".ashx", ".jsp", ".cgi")


def strip_secrets(url: str) -> str:
    """Return `url` without its login or signature, saving them for `restore_secrets`."""
    if re.match(r"s3a?://[^/]*:", url):
        raise InputError(
            "An s3:// URL must not contain credentials or a port. Set AWS_ACCESS_KEY_ID, "
            "AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    if not (parts := _URL_PATTERN.fullmatch(url)):
        return url
    is_http, origin = parts["scheme"] in ("http://", "https://"), parts["scheme"] + parts["host"]
    if parts["login"] and (is_http or ":" in parts["login"]):
        get_credentials().logins[origin], url = parts["login"], origin + parts["rest"]
    path, _, query = parts["rest"].partition("?")
    if not (is_http and _SIGNATURE_PATTERN.search(query)):
        return url
    is_script = PurePosixPath(path).suffix.lower() in _SCRIPT_SUFFIXES
    stripped_url = origin + path + (f"#{compute_cache_key(query)}" if is_script else "")
    get_credentials().signed_urls[stripped_url] = url
    return stripped_url


def restore_secrets(url: str) -> str:
    logins, signed_urls = get_credentials()
    url = signed_urls.get(url, url)
    parts = _URL_PATTERN.fullmatch(url)
    if parts and not parts["login"] and (login := logins.get(parts["scheme"] + parts["host"])):
        return f"{parts['scheme']}{login}@{parts['host']}{parts['rest']}"
    return url
