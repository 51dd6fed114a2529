"""What a settings file may hold."""

import json
import re
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
)
from pydantic_core import core_schema

from collage import targets
from collage.backends.registry import BUILT_IN, plug_ins
from collage.optimizer import workloads
from collage.settings import values
from collage.settings.declaration import COUNT, WHOLE, Declaration, Kind, choice
from collage.settings.options import ALL, DECLARED, Options
from collage.settings.sizes import describe

FORMAT = 1

T = TypeVar("T")


class _OneOrMany:
    """A list, where a lone value stands for a list of one."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return core_schema.no_info_before_validator_function(_listed, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        many = handler(schema)
        return {"anyOf": [many["items"], many]}


class _OrText:
    """Tells the JSON Schema that text may stand for the value."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return {"anyOf": [{"type": "string"}, handler(schema)]}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _distinct(items: list[T]) -> list[T]:
    for index, item in enumerate(items):
        if item in items[:index]:
            raise ValueError(f"item {index + 1} repeats an earlier one. Drop it")
    return items


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _names(value: Any) -> Any:
    return re.findall(r"[^,\s]+", value) if isinstance(value, str) else value


def _sets(value: Any) -> Any:
    """A list of single names is one set of backends. In any other list, each item is a set."""
    items = _listed(value)
    single = all(isinstance(i, str) and len(_names(i)) == 1 and _folded(i) != ALL for i in items)
    return [items] if single else items


def _one_set(names: list[str]) -> list[str]:
    if ALL in names and len(names) > 1:
        raise ValueError(f"{ALL!r} already holds every backend, so name no other beside it")
    return list(dict.fromkeys(names))


def _beside(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context["folder"] if info.context else "", path).resolve()


def _source(text: str, info: ValidationInfo) -> str:
    if not _folded(text).startswith(workloads.PREFIX):
        return str(_beside(values.path(text), info))
    name = _folded(text).removeprefix(workloads.PREFIX).strip()
    if not re.fullmatch(rf"({'|'.join(workloads.ALL)})(@[1-9]\d*)?", name):
        raise ValueError(f"unknown workload {name!r}. Choose from: {', '.join(workloads.ALL)}")
    return workloads.PREFIX + name


def _entry(value: Any) -> Any:
    if isinstance(value, dict) and list(value) == ["workload"]:  # a space followed the colon
        value = f"{workloads.PREFIX}{value['workload']}"
    return value if isinstance(value, dict) else {"model": value}


def _as_the_flag(kind: Kind) -> BeforeValidator:
    """Holds a value to the rules of the flag, which alone knows its forms."""

    def read(value: object, info: ValidationInfo) -> object:
        return None if value is None else _plain(kind.read(value), info)

    return BeforeValidator(read)


def _plain(value: object, info: ValidationInfo | None = None) -> object:
    """As YAML can hold it, and as the flag reads it again."""
    if isinstance(value, dict):
        return {key: _plain(item, info) for key, item in value.items()}
    if isinstance(value, tuple):
        return [-1 if item is None else _plain(item, info) for item in value]
    if isinstance(value, Path) and info:
        return _beside(value, info)
    return describe(value) if isinstance(value, range) else value


def _choice(*names: str) -> object:
    kind = choice(*names)
    return Annotated[kind.in_yaml, _as_the_flag(kind)]


Many = Annotated[list[T], Field(min_length=1), AfterValidator(_distinct), _OneOrMany()]
Whole = Annotated[int, _as_the_flag(WHOLE)]
Count = Annotated[int, _as_the_flag(COUNT)]
Text = Annotated[str, Field(min_length=1)]
_Backend: Any = _choice(*BUILT_IN, *plug_ins())
_Member: Any = _choice(*BUILT_IN, *plug_ins(), ALL)
_CacheState: Any = _choice("shared", "cold", "warm")
_BackendSet = Annotated[
    list[_Member], Field(min_length=1), BeforeValidator(_names), AfterValidator(_one_set), _OrText()
]
_NAMES = {"target": _choice(*targets.NAMES), "pin": dict[str, _Backend]}
"""The types of options whose choices `Options` cannot know."""


def _type(name: str, declared: Declaration) -> Any:
    if name == "backends":
        return Annotated[Many[_BackendSet], BeforeValidator(_sets)]
    plain: Any = _NAMES.get(name, declared.kind.in_yaml)
    if get_origin(plain) is list:
        plain = Many[get_args(plain)]  # type: ignore[misc]
    elif get_origin(plain) is dict:
        plain = Annotated[plain, _OrText()]
    if getattr(Options, name, {}) is None and declared.axis:
        plain |= None
    one = Annotated[plain, _as_the_flag(declared.kind)]
    return Many[one] if declared.axis else one


def _with_options(per_model: bool) -> Any:
    """A base class that has a key for each option. A model's entry has no defaults of its own."""
    keys: dict[str, Any] = {}
    for each in fields(Options):
        declared = DECLARED[each.name]
        default = None if per_model or each.default in (MISSING, (), "") else each.default
        about = declared.help[0].upper() + declared.help[1:] + "."
        about += " An experiment tries each of a list." * declared.axis
        about += " Not for an experiment." * declared.optimize_only
        if declared.per_model or not per_model:
            default = [default] if declared.axis and default else default
            keys[each.name] = _type(each.name, declared) | None, _about(about, default)
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return create_model("Options", __config__=config, **keys)


def _about(text: str, default: object = None) -> Any:
    return Field(default, description=text)


class ModelEntry(_with_options(per_model=True)):  # type: ignore[misc]
    """A model, with settings that are its alone."""

    model: Annotated[Text, AfterValidator(_source)] = Field(
        description="An ONNX file, or workload:NAME."
    )
    name: Text | None = _about("What tables and plots call it.")

    @property
    def label(self) -> str:
        return self.name or Path(self.model.removeprefix(workloads.PREFIX)).stem


class Settings(_with_options(per_model=False)):  # type: ignore[misc]
    """Settings for `collage optimize --config` and `collage experiment`."""

    model_config = ConfigDict(title="Collage settings")

    format: Literal[1] = _about("The version of this layout.", FORMAT)
    title: Text | None = _about("Experiments only: the heading of the table and the plots.")
    models: Many[Annotated[ModelEntry, BeforeValidator(_entry), _OrText()]] | None = _about(
        "The models of an experiment. An optimization takes the settings of its own model's entry."
    )
    batch_sizes: Many[Count] | None = _about("Experiments only: by default, each model's own.")
    cache: Many[_CacheState] = _about(
        "Experiments only: whether a build starts from the cost cache as it is, an empty one, or "
        "one that holds its costs.",
        ["shared"],
    )
    builds: Count = _about("Experiments only: optimizations of each cell, by successive seeds.", 1)
    repeats: Whole = _about("Experiments only: interleaved rounds of timing. 0 times nothing.", 7)
    peers: bool = _about("Experiments only: also time the engines on the original model.", False)
    reuse_builds: bool = _about(
        "Experiments only: keep modules in the cache folder, and use an identical one again.", False
    )
    timeout: Count = _about("Experiments only: seconds after which a build has failed.", 86400)


def json_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | Settings.model_json_schema(), indent=1)
