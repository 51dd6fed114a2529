"""The `.collage` file: a zip with a versioned manifest, checksums, and no pickle."""

import functools
import gzip
import hashlib
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from collage.errors import first_line
from collage.runtime.files import replacing
from collage.runtime.format.members import FORMAT, MANIFEST, File, StoredObjects, StoredWeights
from collage.runtime.legacy import reading as legacy
from collage.runtime.legacy.program import VmProgram
from collage.runtime.packing import Weight, product
from collage.runtime.program import External, Program
from collage.runtime.sizes import Bounds, Formula
from collage.runtime.spec import TensorSpec
from collage.runtime.state import by_their_names

_WORTH_COMPARING = 1 << 20  # bytes


@dataclass(frozen=True)
class IndexLimit:
    """An input that indexes a table of `size` entries."""

    size: int
    node: str


@dataclass(frozen=True)
class Choice:
    """The values of an input that lead to one branch: these, or with `others`, all but these."""

    values: tuple[int, ...]
    others: bool = False

    def takes(self, value: int) -> bool:
        return (value in self.values) != self.others

    def describe(self, name: str) -> str:
        words = " or ".join(map(json.dumps, self.values))
        return f"{name} other than {words}" if self.others else f"{name}={words}"


@dataclass(frozen=True)
class Pieces:
    """How a large batch is cut, to run a few of its rows at a time."""

    inputs: tuple[str, ...]
    """Those that have its rows along their first axes, as all the outputs do."""
    elements: int
    """For each thread, the most that one of them has in a piece of more than one row."""


@dataclass(frozen=True)
class Branch:
    """The programs for calls that go one way, on one level of CPU. See `Contents` for fields."""

    when: dict[str, Choice]
    program: Program | VmProgram
    others: tuple[tuple[int, Program | VmProgram], ...]
    ranges: dict[str, Bounds]
    work: Any
    limits: dict[str, IndexLimit]
    needs: dict[str, Any]
    plain: Program | None = None

    @property
    def programs(self) -> list[Program | VmProgram]:
        """One for each placement."""
        return [self.program, *(program for _, program in self.others)]

    @property
    def when_guarded(self) -> list["Branch"]:
        """Any `plain` program, as a branch of its own."""
        return [replace(self, program=self.plain, others=(), plain=None)] if self.plain else []


@dataclass(frozen=True)
class Contents:
    """All that a module is."""

    target: str
    threads: int
    needs: dict[str, Any]
    program: Program | VmProgram
    weights: Mapping[str, np.ndarray]
    limits: dict[str, IndexLimit]
    report: dict[str, Any]
    ir: bytes
    """The annotated Relax module, as TVM's JSON."""
    graph: bytes
    """The model before it had sizes, as the blob of a `Region` over those `weights` it names."""
    graph_weights: tuple[str, ...]
    metadata: dict[str, Any] = field(default_factory=dict)
    """What the ONNX file says of itself, and of its inputs and outputs."""
    ranges: dict[str, Bounds] = field(default_factory=dict)
    work: Any = 0
    """A formula of the symbols in `ranges`: roughly how much arithmetic a call takes."""
    others: tuple[tuple[int, Program | VmProgram], ...] = ()
    """Programs that take over from `program`, each from that much work on, least first."""
    defaults: dict[str, str] = field(default_factory=dict)
    """For each input that a call may leave out, the weight that then takes its place."""
    restored: Mapping[str, tuple[Weight, ...]] = field(default_factory=dict)
    """Those of `graph_weights` that are stored only as rounded, each as a product of factors."""
    state: dict[str, str] = field(default_factory=dict)
    """The outputs that a stream keeps, each with the input that it returns as."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """Inputs that are built in, with their values as lists."""
    when: dict[str, Choice] = field(default_factory=dict)
    """The values of the inputs that choose a branch, on the calls that `program` is for."""
    branches: tuple[Branch, ...] = ()
    """For other values of those, and then for lower levels of CPU."""
    declared: tuple[TensorSpec, ...] = ()
    """With `when`, all the model's inputs. A program has only those that it reads."""
    objects: Mapping[str, bytes] = field(default_factory=dict)
    """By symbol, the kernels as object files, from which a C library is linked."""
    plain: Program | None = None
    """For calls that fail a guard, at any size. With none, they go on to the next branch."""
    pieces: Pieces | None = None

    @property
    def levels(self) -> list[dict[str, Any]]:
        """What each level's programs need of a machine, the best first."""
        every = [branch.needs for branch in self.every_branch]
        return [needs for at, needs in enumerate(every) if needs not in every[:at]]

    @property
    def kept(self) -> dict[str, str]:
        """`state`, less what no program takes. A module of format 1 has it only in its names."""
        names = {spec.name for spec in self.inputs}
        pairs = self.state or by_their_names((spec.name for spec in self.program.outputs), names)
        return {output: name for output, name in pairs.items() if name in names}

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.declared or self.program.inputs

    @property
    def every_branch(self) -> list[Branch]:
        own = self.when, self.program, self.others, self.ranges, self.work, self.limits, self.needs
        return [Branch(*own, self.plain), *self.branches]

    def graph_weight(self, name: str) -> np.ndarray:
        """One of `graph_weights`. One that is restored has its elements in order, in any shape."""
        if name not in self.restored:
            return self.weights[name]
        return product(factor.pack(self.weights[factor.source]) for factor in self.restored[name])

    @property
    def programs(self) -> list[Program | VmProgram]:
        """One for each placement of each branch, in the report's order."""
        return [program for branch in self.every_branch for program in branch.programs]

    @property
    def routes(self) -> list[Branch]:
        """The branches in the order that a call tries them, each followed by its plain one."""
        return [each for branch in self.every_branch for each in (branch, *branch.when_guarded)]

    @property
    def every_program(self) -> list[Program | VmProgram]:
        """The plain ones too."""
        return [program for branch in self.routes for program in branch.programs]

    def with_programs(self, programs: Iterable[Any]) -> "Contents":
        """With these in the places of `every_program`."""
        new = iter(programs)
        first, *others = (
            replace(
                branch,
                program=next(new),
                others=tuple((work, next(new)) for work, _ in branch.others),
                plain=branch.plain and next(new),
            )
            for branch in self.every_branch
        )
        return replace(self, **vars(first), branches=tuple(others))


def write(contents: Contents, path: Path) -> None:
    """In today's format, unless its programs cannot be."""
    checksums: dict[str, str] = {}
    members: dict[str, str] = {}
    version = legacy.version_of(contents.program) or FORMAT
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: Any, shared: bool = False) -> str:
            checksum = hashlib.sha256(data).hexdigest()
            if shared and (earlier := members.setdefault(checksum, name)) != name:
                return earlier
            checksums[name] = checksum
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                member.write(data)
            return name

        programs = list(map(asdict, contents.every_program))
        for number, program in enumerate(programs):
            program.pop("replays", None)
            for part in [key for key, value in program.items() if isinstance(value, bytes)]:
                program[part] = add(f"programs/{number}/{part}", program[part])
            for index, external in enumerate(program["externals"]):
                external["blob"] = add(f"programs/{number}/blobs/{index}", external["blob"])
        first, *branches = map(_described, contents.every_branch)
        optional: dict[str, Any] = {"restored": contents.restored, "state": contents.state}
        optional |= {"branches": branches, "fixed": contents.fixed, "declared": contents.declared}
        optional["pieces"] = contents.pieces
        optional["objects"] = {
            symbol: add(f"objects/{number}.gz", gzip.compress(code, 1, mtime=0))
            for number, (symbol, code) in enumerate(contents.objects.items())
        }
        manifest = {
            "format": version,
            "target": contents.target,
            "threads": contents.threads,
            "programs": programs,
            **first,
            "metadata": contents.metadata,
            "weights": _write_weights(contents.weights, add),
            "defaults": contents.defaults,
            **{key: value for key, value in optional.items() if value},
            "report": add("report.json", json.dumps(contents.report).encode()),
            "ir": add("ir.json.gz", gzip.compress(contents.ir, 1, mtime=0))
            if version > 1
            else add("ir.json", contents.ir),
            "graph": add("graph", contents.graph),
            "graph_weights": contents.graph_weights,
            "checksums": checksums,
        }
        archive.writestr(zipfile.ZipInfo(MANIFEST), json.dumps(manifest, default=asdict))


_USUAL = ("step", 1), ("ceilings", ())


def _described(branch: Branch) -> dict[str, Any]:
    return {
        "ranges": {
            name: {key: n for key, n in asdict(bounds).items() if (key, n) not in _USUAL}
            for name, bounds in branch.ranges.items()
        },
        "work": branch.work,
        "switches": [work for work, _ in branch.others],
        "limits": branch.limits,
        "needs": branch.needs,
        **({"when": branch.when} if branch.when else {}),
        **({"plain": True} if branch.plain else {}),
    }


def _write_weights(weights: Mapping[str, np.ndarray], add: Callable[..., str]) -> dict[str, Any]:
    """Equal bytes are stored once, and so are a large matrix and its transpose."""
    entries: dict[str, dict[str, Any]] = {}
    matrices: dict[object, str] = {}
    for index, (name, array) in enumerate(weights.items()):
        entry = entries[name] = {"shape": array.shape, "dtype": array.dtype.name}
        if array.ndim == 2 and array.nbytes >= _WORTH_COMPARING:
            twin = matrices.get((array.shape[::-1], array[:, 0].tobytes()))
            if (
                twin
                and weights[twin].dtype == array.dtype
                and np.array_equal(weights[twin].T, array)
            ):
                entry |= {"member": entries[twin]["member"], "transposed": True}
                continue
            matrices[array.shape, array[0].tobytes()] = name
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        entry["member"] = add(f"weights/{index}", data, shared=True)
    return entries


def read(path: Path) -> Contents:
    """Open a module. Weights stay in the file until they are asked for."""
    file = File(path)
    manifest = file.manifest
    try:
        programs = (_read_program(file, program) for program in manifest["programs"])
        first, *branches = (
            _read_branch(each, programs) for each in (manifest, *manifest.get("branches", ()))
        )
        return Contents(
            target=manifest["target"],
            threads=manifest["threads"],
            **vars(first),
            weights=StoredWeights(file, "weights"),
            report=json.loads(file.member(manifest["report"])),
            ir=(gzip.decompress if manifest["format"] > 1 else bytes)(file.member(manifest["ir"])),
            graph=file.member(manifest["graph"]),
            graph_weights=tuple(manifest["graph_weights"]),
            metadata=manifest.get("metadata", {}),
            state=manifest.get("state", {}),
            pieces=(cut := manifest.get("pieces"))
            and Pieces(tuple(cut["inputs"]), cut["elements"]),
            fixed=manifest.get("fixed", {}),
            branches=tuple(branches),
            objects=StoredObjects(file, "objects"),
            declared=tuple(map(TensorSpec.from_json, manifest.get("declared", ()))),
            defaults=manifest.get("defaults", {}),
            restored={
                name: tuple(map(Weight.from_json, factors))
                for name, factors in manifest.get("restored", {}).items()
            },
        )
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise file.damaged(f"its manifest is incomplete: {first_line(error)}") from error


def read_metadata(path: Path) -> dict[str, Any]:
    """Without reading any code or weights."""
    return dict(File(path).manifest.get("metadata", {}))


def _read_branch(data: dict[str, Any], programs: Iterator[Any]) -> Branch:
    when = data.get("when", {})
    return Branch(
        when={name: Choice(tuple(own["values"]), own["others"]) for name, own in when.items()},
        program=next(programs),
        others=tuple((work, next(programs)) for work in data.get("switches", ())),
        ranges={name: Bounds.from_json(given) for name, given in data.get("ranges", {}).items()},
        work=Formula.from_json(data.get("work", 0)),
        limits={name: IndexLimit(**limit) for name, limit in data["limits"].items()},
        needs=data["needs"],
        plain=next(programs) if data.get("plain") else None,
    )


def _read_program(file: File, data: dict[str, Any]) -> Any:
    version = file.manifest["format"]
    older = functools.partial(legacy.program, version, member=file.member)
    return (Program.from_json if version == FORMAT else older)(
        data,
        library=file.member(data["library"]),
        inputs=tuple(map(TensorSpec.from_json, data["inputs"])),
        outputs=tuple(map(TensorSpec.from_json, data["outputs"])),
        weights=tuple(map(Weight.from_json, data["weights"])),
        externals=tuple(
            External(e["symbol"], e["runtime"], file.member(e["blob"]), tuple(e["weights"]))
            for e in data["externals"]
        ),
        cells=data["cells"],
    )
