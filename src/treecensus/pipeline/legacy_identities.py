"""Restoration, during planning, of the scene identities in the cache keys of release 0.1.0."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from treecensus.io.store import Store
from treecensus.pipeline.ancillary import SCENE_LIST_ADAPTER
from treecensus.pipeline.catalog.items import JSON_TYPE
from treecensus.pipeline.catalog.layout import RUNS_DIRECTORY, RunPaths, read_json
from treecensus.pipeline.plan import TilePlan
from treecensus.sources.files.aliases import get_alias_key, read_aliases, write_aliases
from treecensus.sources.scene import LegacyIdentity, Scene


class LegacyIdentities:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._new_aliases: dict[str, LegacyIdentity] = {}

    def restore_scenes(self, scenes: Sequence[Scene]) -> list[Scene]:
        """Return `scenes`, each with its legacy identity if a run was planned with that one."""
        return [self._restore_scene(scene) for scene in scenes]

    def save_aliases(self) -> None:
        if self._new_aliases:
            write_aliases(self._store, self._new_aliases)

    def _restore_scene(self, scene: Scene) -> Scene:
        key = get_alias_key(scene.href, scene.identity)
        legacy = self._aliases.get(key)
        if not legacy and scene.legacy and (scene.href, scene.legacy) in self._planned_identities:
            legacy = self._new_aliases[key] = scene.legacy
        return scene.model_copy(update=dict(legacy)) if legacy else scene

    @cached_property
    def _aliases(self) -> dict[str, LegacyIdentity]:
        return read_aliases(self._store)

    @cached_property
    def _planned_identities(self) -> set[tuple[str, LegacyIdentity]]:
        identities: set[tuple[str, LegacyIdentity]] = set()
        for name in self._store.list_directories(RUNS_DIRECTORY):
            # A damaged plan must not prevent planning again.
            with suppress(ValueError):
                identities.update(
                    (scene.href, LegacyIdentity.model_validate(scene, from_attributes=True))
                    for scene in _read_planned_scenes(self._store, name)
                )
        return identities


def _read_planned_scenes(store: Store, name: str) -> Iterator[Scene]:
    paths = RunPaths(name)
    directory = paths.get_plan_directory(str(read_json(store, paths.pointer_path).get("plan")))
    for line in (store.read(f"{directory}/tiles.jsonl") or b"").splitlines():
        tile = TilePlan.model_validate_json(line)
        yield from (*tile.scenes, *(tile.landcover.scenes if tile.landcover else ()))
    for layer in read_json(store, f"{directory}/plan.json").get("layers", {}).values():
        if layer["media_type"] == JSON_TYPE:
            yield from SCENE_LIST_ADAPTER.validate_json(store.read(layer["path"]) or "[]")
