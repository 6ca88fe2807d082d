"""Configuration from a YAML file and flags, validated by pydantic."""

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from os import PathLike, fspath
from typing import Any, ClassVar, Literal, get_args

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from treecensus.errors import InputError
from treecensus.io.store import is_local, read_input, to_absolute_url
from treecensus.io.store.lookup import find_file_info
from treecensus.runtime import count_usable_cores

# Size limit of a config file, both as stored and with its aliases expanded.
MAX_CONFIG_BYTES = 2**18
# The settings that name an input file or directory, as does any string in the group `analysis`.
_SHARED_INPUT_KEYS = (
    *("analysis", "aoi", "areas", "forest_type", "init", "labels", "landcover", "model"),
    *("phenology", "plots", "reference", "zones"),
)
# Values of those settings that name a built-in source, even if a directory has the same name.
_NAMED_INPUTS = ("bundled", "fofem", "fofem-direct", "landsat", "none", "scenes", "worldcover")


class BaseConfig(BaseModel):
    """Immutable config model that rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )
    # Keys at any depth that name an input file, in addition to the shared ones.
    extra_input_keys: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _normalize_input(cls, data: Any) -> Any:
        """Convert paths to strings, and treat a known key with a null value as unset."""
        if not isinstance(data, Mapping):
            return data
        return {
            key: fspath(value) if isinstance(value, PathLike) else value
            for key, value in data.items()
            if value is not None or key not in cls.model_fields
        }


class _StrictLoader(yaml.SafeLoader):
    """YAML loader that rejects duplicate keys, where PyYAML would silently keep the last."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Limit the expanded size: a few lines of nested aliases can expand to gigabytes."""
        stack, size = [node], 0
        while stack and size <= MAX_CONFIG_BYTES:
            size += len((current := stack.pop()).value)
            if isinstance(current, yaml.MappingNode):
                stack += chain(*current.value)
            elif isinstance(current, yaml.SequenceNode):
                stack += current.value
        if size > MAX_CONFIG_BYTES:
            raise yaml.YAMLError(
                f"alias expansion exceeds the limit of {MAX_CONFIG_BYTES // 1024} KiB"
            )
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.YAMLError(f"{key.value} is set twice (line {key.start_mark.line + 1})")
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML would parse the name 2020_06 as 202006, 010 as 8 and `no` as false. Pydantic knows each
# field's type, so every scalar except null stays a string until validation.
_StrictLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def load_config[S: BaseConfig](
    config_class: type[S],
    file: str | PathLike[str] | None,
    overrides: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
) -> S:
    """Validate `defaults`, overridden by `file` and then by the non-None `overrides`."""
    file_values = _normalize_keys(config_class, _read_yaml(fspath(file)).items()) if file else {}
    try:
        return config_class.model_validate(
            _merge_overrides({**(defaults or {}), **file_values}, overrides)
        )
    except ValidationError as error:
        messages = "; ".join(
            _format_validation_error(config_class, detail) for detail in error.errors()
        )
        raise InputError(f"Invalid settings: {messages}") from None


def list_input_urls(settings: BaseConfig, *files: str | PathLike[str] | None) -> list[str]:
    """List the absolute URLs of `files` and of the inputs in `settings`, except `imagery`."""
    input_keys = {*_SHARED_INPUT_KEYS, *settings.extra_input_keys}

    def iter_input_paths(value: Any, is_input: bool) -> Iterator[str]:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from iter_input_paths(item, is_input or key in input_keys)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from iter_input_paths(item, is_input)
        elif is_input and isinstance(value, str) and value.lower() not in _NAMED_INPUTS:
            yield value

    paths = [fspath(file) for file in files if file]
    paths += iter_input_paths(settings.model_dump(), is_input=False)
    # A vector input may be given as `file#layer`.
    names = {name for path in paths for name in (path, path.rpartition("#")[0]) if name}
    return sorted(
        {to_absolute_url(name) for name in names if not is_local(name) or find_file_info(name)}
    )


def _read_yaml(file: str) -> dict[str, Any]:
    if (info := find_file_info(file)) and (info["size"] or 0) > MAX_CONFIG_BYTES:
        raise InputError(
            f"The config file {file} exceeds the limit of {MAX_CONFIG_BYTES // 1024} KiB."
        )
    try:
        content = yaml.load(read_input(file, "config file"), _StrictLoader)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{file} is not plain text in UTF-8: {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{file} is not valid YAML (indent with plain spaces): {error}") from None
    except RecursionError:
        raise InputError(f"{file} is nested too deeply.") from None
    if not isinstance(content, dict | None):
        raise InputError(f"{file} must contain a YAML mapping (`key: value` lines).")
    return content or {}


def _normalize_keys(
    config_class: type[BaseModel], pairs: Iterable[tuple[Any, Any]]
) -> dict[str, Any]:
    """Normalize flag-style and dotted keys, such as `budget-km2` and `naip.provider`."""
    values, groups = dict[str, Any](), defaultdict[str, list[tuple[Any, Any]]](list)
    for key, value in pairs:
        prefix, dot, subkey = str(key).partition(".")
        name = re.sub(r"[\s-]+", "_", prefix.strip().lstrip("-").lower())
        group = _get_nested_configs(config_class).get(name)
        if group and (dot or isinstance(value, Mapping)):
            groups[name] += [(subkey, value)] if dot else value.items()
            continue
        name = name if name in config_class.model_fields and not dot else str(key)
        if name in values:
            raise InputError(f"Invalid settings: `{name}` is set twice")
        values[name] = value
    if duplicates := [name for name in groups if values.get(name) is not None]:
        raise InputError(f"Invalid settings: `{duplicates[0]}` is set twice")
    return values | {
        name: _normalize_keys(_get_nested_configs(config_class)[name], group_pairs)
        for name, group_pairs in groups.items()
    }


def _merge_overrides(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            group = merged.get(key) or {}
            value = _merge_overrides(group, value) or None if isinstance(group, Mapping) else None
        if value is not None:
            merged[key] = value
    return merged


def _format_validation_error(config_class: type[BaseModel], detail: Mapping[str, Any]) -> str:
    name = ".".join(map(str, detail["loc"]))
    if detail["type"] == "missing":
        return f"`{name}` is required"
    if detail["type"] == "extra_forbidden":
        suggestions = difflib.get_close_matches(name.lower(), _list_keys(config_class), n=1)
        hint = f" (did you mean `{suggestions[0]}`?)" if suggestions else ""
        return f"unknown key `{name}`{hint}"
    message = str(detail["msg"]).removeprefix("Value error, ")
    return f"`{name}`: {message} (got {detail['input']!r:.80})" if name else message


def _list_keys(config_class: type[BaseModel]) -> list[str]:
    nested_keys = (
        f"{name}.{key}"
        for name, group in _get_nested_configs(config_class).items()
        for key in _list_keys(group)
    )
    return [*config_class.model_fields, *nested_keys]


@cache
def _get_nested_configs(config_class: type[BaseModel]) -> dict[str, type[BaseModel]]:
    return {
        name: field_type
        for name, field in config_class.model_fields.items()
        for field_type in (field.annotation, *get_args(field.annotation))
        if isinstance(field_type, type) and issubclass(field_type, BaseModel)
    }


Precision = Literal["auto", "fp32", "bf16", "fp16"]


class ComputeConfig(BaseConfig):
    """Execution settings, which affect results only through floating-point rounding."""

    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Precision = "auto"
    window_px: int | None = Field(None, ge=64, le=8192)
    threads: int | None = Field(None, ge=1, le=1024)
    workers: int = Field(2, ge=1, le=256, description="Number of tiles processed concurrently")

    @property
    def thread_count(self) -> int:
        return self.threads or count_usable_cores()

    def apply_worker_environment(self) -> ComputeConfig:
        """Return a copy with `device` and `threads` overridden by environment variables.

        A pod sees all cores of its node, so it cannot detect its own allocation.
        """
        overrides = {
            key: os.environ.get(f"TREECENSUS_{key.upper()}") for key in ("device", "threads")
        }
        return load_config(ComputeConfig, None, overrides, self.model_dump())


def split_comma_list(value: Any) -> Any:
    """Split a string at commas and strip its items; return any other value unchanged."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value
