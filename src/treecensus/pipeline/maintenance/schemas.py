"""Offline STAC validation against the schemas bundled with pystac."""

import json
from functools import cache
from importlib.resources import files

from jsonschema import Draft7Validator
from jsonschema.exceptions import best_match
from pystac import STACObjectType
from pystac.validation import JsonSchemaSTACValidator
from pystac.validation.schema_uri_map import DefaultSchemaUriMap

from treecensus.pipeline.catalog.items import STAC_VERSION, list_extensions
from treecensus.typing import Json

_EXTENSIONS_URL = "https://stac-extensions.github.io/"


def validate_stac_document(document: Json) -> str | None:
    """Return the first violation of the core schema or a bundled extension schema, or None."""
    if document.get("type") not in list(STACObjectType):
        return "is not valid STAC: `type` is missing or unknown"
    core_uri = DefaultSchemaUriMap().get_object_schema_uri(
        STACObjectType(document["type"]), STAC_VERSION
    )
    if error := _find_schema_error(document, str(core_uri)):
        return error
    declared_uris = document.get("stac_extensions", [])
    used_uris = list_extensions(
        document.get("properties", {}), *document.get("assets", {}).values()
    )
    names = {uri.removeprefix(_EXTENSIONS_URL).partition("/")[0] for uri in declared_uris}
    for uri in used_uris:
        if uri.removeprefix(_EXTENSIONS_URL).partition("/")[0] not in names:
            return f"is not valid STAC: it uses {uri} and does not declare it"
    return next(filter(None, (_find_schema_error(document, uri) for uri in declared_uris)), None)


def _find_schema_error(document: Json, uri: str) -> str | None:
    validator = _load_validator(uri)
    if validator and (error := best_match(validator.iter_errors(document))):
        return f"is not valid STAC: at {error.json_path}, {error.message:.200}"
    return None


@cache
def _load_validator(uri: str) -> Draft7Validator | None:
    """Build a cached validator for `uri`, since pystac rechecks the schema for each document."""
    pystac_validator = JsonSchemaSTACValidator(allow_list=[])
    if not (schema := pystac_validator.schema_cache.get(uri)):
        name = uri.removeprefix(_EXTENSIONS_URL).removesuffix("/schema.json")
        file = files("pystac.extensions").joinpath(f"json-schema/{name}.json")
        if not (uri.startswith(_EXTENSIONS_URL) and file.is_file()):
            return None
        schema = json.loads(file.read_text(encoding="utf-8"))
    return Draft7Validator(schema, registry=pystac_validator.registry.crawl())
