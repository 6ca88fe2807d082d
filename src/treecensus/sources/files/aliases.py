"""The identities that release 0.1.0 gave to VRTs and to rasters with sidecars.

Step keys and samples depend on them. A store therefore maps such a raster's current identity to
the legacy one, for as long as the current identity stays the same.
"""

from collections.abc import Mapping

from pydantic import TypeAdapter

from treecensus.io.store import Store, compute_cache_key
from treecensus.sources.scene import LegacyIdentity

_DIRECTORY = "data/identities"
_ALIASES = TypeAdapter(dict[str, LegacyIdentity])


def get_alias_key(href: str, identity: str) -> str:
    return compute_cache_key(href, identity)


def read_aliases(store: Store) -> dict[str, LegacyIdentity]:
    """Return the legacy identities, by `get_alias_key` of the current ones."""
    aliases: dict[str, LegacyIdentity] = {}
    for name in sorted(store.list_sizes(_DIRECTORY)):
        if name.endswith(".json"):
            aliases |= _ALIASES.validate_json(store.read_required(f"{_DIRECTORY}/{name}"))
    return aliases


def write_aliases(store: Store, aliases: Mapping[str, LegacyIdentity]) -> None:
    """Write `aliases` to a new file, so that concurrent plans overwrite nothing."""
    content = _ALIASES.dump_json(dict(aliases))
    store.write(f"{_DIRECTORY}/{compute_cache_key(content.decode())}.json", content)
