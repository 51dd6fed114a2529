"""What a settings file may hold."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo
from pydantic_core import core_schema

from collage import targets
from collage.backends.registry import BUILT_IN, plug_ins
from collage.errors import UsageError
from collage.optimizer import workloads
from collage.settings.options import ALL, PRECISIONS, SEARCHES, Options, usual_name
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


class _Choice:
    """One of some names, in any letter case."""

    def __init__(self, *names: str) -> None:
        self._names = core_schema.literal_schema(list(names))

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return core_schema.no_info_before_validator_function(usual_name, self._names)


class _OrText:
    """Tells the JSON Schema that text may stand for the value."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return {"anyOf": [{"type": "string"}, handler(schema)]}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ValueError(f"item {index + 1} repeats an earlier one. Drop it")
    return values


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"it must be a number, not {str(value).lower()}")
    return value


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
    try:
        return Path(info.context["folder"] if info.context else "", path.expanduser()).resolve()
    except RuntimeError:
        raise ValueError(f"{path} starts with the home of an unknown user") from None


def _source(text: str, info: ValidationInfo) -> str:
    if not _folded(text).startswith(workloads.PREFIX):
        return str(_beside(Path(text), info))
    name = _folded(text).removeprefix(workloads.PREFIX).strip()
    if not re.fullmatch(rf"({'|'.join(workloads.ALL)})(@[1-9]\d*)?", name):
        raise ValueError(f"unknown workload {name!r}. Choose from: {', '.join(workloads.ALL)}")
    return workloads.PREFIX + name


def _entry(value: Any) -> Any:
    if isinstance(value, dict) and list(value) == [
        "workload"
    ]:  # typed with a space after the colon
        value = f"{workloads.PREFIX}{value['workload']}"
    return value if isinstance(value, dict) else {"model": value}


def _as_the_flag(value: Any, info: ValidationInfo) -> Any:
    """Hold a value to the rules of the flag of the same name, which alone knows its forms."""
    try:
        parsed = getattr(Options.parse(**{str(info.field_name): value}), str(info.field_name))
    except UsageError as error:
        raise ValueError(re.sub(r"^--\S+", "it", str(error))) from None
    return _plain(parsed)


def _plain(value: Any) -> Any:
    """As JSON can hold it, and as the flag reads it again."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [-1 if size is None else _plain(size) for size in value]
    return describe(value) if isinstance(value, range) else value


_AS_THE_FLAG = BeforeValidator(_as_the_flag)
Backend = Annotated[str, _Choice(*BUILT_IN, *plug_ins())]
Member = Annotated[str, _Choice(*BUILT_IN, *plug_ins(), ALL)]
Target = Annotated[str, _Choice(*targets.NAMES)]
Search = Annotated[str, _Choice(*SEARCHES)]
Precision = Annotated[str, _Choice(*PRECISIONS)]
CacheState = Annotated[str, _Choice("shared", "cold", "warm")]
Many = Annotated[list[T], Field(min_length=1), AfterValidator(_distinct), _OneOrMany()]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_switch)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_switch)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)]
Text = Annotated[str, Field(min_length=1)]
File = Annotated[Path, AfterValidator(_beside)]
BackendSet = Annotated[
    list[Member], Field(min_length=1), BeforeValidator(_names), AfterValidator(_one_set), _OrText()
]
BackendSets = Annotated[Many[BackendSet], BeforeValidator(_sets)]


def _about(text: str, default: Any = None) -> Any:
    return Field(default, description=text)


class _PerModel(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    dims: Annotated[dict[str, int | str | list[int]], _AS_THE_FLAG, _OrText()] = _about(
        "The size of each named dimension: 128, 1..512, 64..640/32 or past+seq.", {}
    )
    input_shapes: Annotated[dict[str, list[int | str] | str], _AS_THE_FLAG, _OrText()] = _about(
        "Inputs' whole shapes, as [1, 3, 224, 224] or 1..4x3x224x224.", {}
    )
    inputs: Many[File] | None = _about(
        "Real data: .npz files, one call a file, or folders of them."
    )
    pin: Annotated[dict[str, Backend], _AS_THE_FLAG, _OrText()] = _about(
        "Node names or globs, each with its backend.", {}
    )
    fix: Annotated[dict[str, Any], _AS_THE_FLAG, _OrText()] = _about(
        "Inputs that become constants, each with its value.", {}
    )
    state: Annotated[dict[str, str], _AS_THE_FLAG, _OrText()] = _about(
        "Outputs or globs, each with the input that it returns as in a stream.", {}
    )


class ModelEntry(_PerModel):
    """A model, with settings that are its alone."""

    model: Annotated[Text, AfterValidator(_source)] = Field(
        description="An ONNX file, or workload:NAME."
    )
    name: Text | None = _about("What tables and plots call it.")
    backends: BackendSets | None = _about("In place of those at the top level.")

    @property
    def label(self) -> str:
        return self.name or Path(self.model.removeprefix(workloads.PREFIX)).stem


class Settings(_PerModel):
    """Settings for `collage optimize --config` and `collage experiment`."""

    model_config = ConfigDict(title="Collage settings")

    format: Literal[1] = _about("The version of this layout.", FORMAT)

    # These take one value for an optimization. An experiment tries each of a list.
    backends: BackendSets = _about(
        f"A list of backends, or a list of such lists. {ALL!r} is every usable one.", [[ALL]]
    )
    search: Many[Search] = _about("The level of search.", [Options.search])
    threads: Many[Count] | None = _about("By default, every physical core.")
    precision: Many[Precision] | None = _about(
        "By default fp32. tf32 and fp16 are for the GPU. With max_error it is the narrowest format "
        "allowed, and by default any."
    )
    max_error: Many[Amount | None] | None = _about(
        "The relative L2 error that narrow formats may add. In a list, null is no budget."
    )

    target: Target | None = _about("By default the backends', or else a usable GPU.")
    seed: Whole = _about("For generated data and the search.", Options.seed)
    cpu: Annotated[Text | list[Text] | None, _AS_THE_FLAG] = _about(
        "A lower level to build for, such as x86-64-v3, or several for one file."
    )
    time_budget: Annotated[Amount, _AS_THE_FLAG, _OrText()] = _about(
        "Seconds for the second level of search.", Options.time_budget
    )
    tune_trials: Whole | None = _about("tvm-tuned's trials, over the whole model.")
    atol: Amount = _about("The absolute error allowed.", Options.atol)
    rtol: Amount | None = _about("The relative error allowed: 1e-4 in fp32.")
    cache_dir: File | None = _about("The folder of the cost cache.")
    cluster: Text | None = _about("The address of a Dask scheduler.")

    placement: File | None = _about("Optimize only: a report whose placement to replay.")
    report: File | None = _about("Optimize only: where to write the report.")
    function: Text | None = _about("Optimize only: which function of a Relax module.", None)
    race: bool | None = _about("Optimize only: false skips the verdict's race against the engines.")
    dry_run: bool = _about("Optimize only: list the candidates, and measure nothing.", False)

    title: Text | None = _about("Experiments only: the heading of the table and the plots.")
    models: Many[Annotated[ModelEntry, BeforeValidator(_entry), _OrText()]] | None = _about(
        "The models of an experiment. An optimization takes the settings of its own model's entry."
    )
    batch_sizes: Many[Count] | None = _about("Experiments only: by default, each model's own.")
    cache: Many[CacheState] = _about(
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
