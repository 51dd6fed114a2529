"""Every name, argument and flag that a release's manual shows is still there."""

import json
import pkgutil

import pytest
import released_interface as interface
from released_calls import FILES

import collage
from collage.tools.cli import main

RELEASED = json.loads((FILES / "interface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def breaks(old, new):
    """How a call that fitted the old parameters could fail on the new ones, or mean otherwise."""
    before, now = ({name: rest for name, *rest in each} for each in (old, new))
    order = [[name for name, kind, _ in each if kind in POSITIONAL] for each in (old, new)]
    if order[1][: len(order[0])] != order[0]:
        yield f"its positions were {order[0]}"
    for name, (kind, default) in before.items():
        if kind in VARIADIC:
            if all(kind != other for other, _ in now.values()):
                yield f"it lost *{name}"
        elif name not in now:
            yield f"it lost {name}"
        elif default not in (None, now[name][1]):
            yield f"the default of {name} was {default}"
    for name, (kind, default) in now.items():
        if name not in before and default is None and kind not in VARIADIC:
            yield f"it now needs {name}"


@pytest.mark.parametrize(
    ("new", "count"),
    [
        (lambda a, b=1, c=2, *, d=0: 0, 0),
        (lambda b=1, a=0: 0, 1),
        (lambda a, b=2: 0, 1),
        (lambda a, b=1, *, c: 0, 1),
        (lambda a: 0, 2),
    ],
)
def test_only_an_addition_counts_as_compatible(new, count):
    assert len(list(breaks(*map(interface.parameters, (lambda a, b=1: 0, new))))) == count


def test_python_names_and_their_arguments():
    faults = []
    for path, old in RELEASED["python"].items():
        new = interface.parameters(pkgutil.resolve_name(path))
        faults += [f"{path}: {fault}" for fault in (breaks(old, new) if old else ())]
    assert faults == []
    paths = (path.partition(":") for path in RELEASED["python"])
    exported = {name.split(".")[0] for home, _, name in paths if home == "collage"}
    assert exported <= set(collage.__all__)


def test_errors_keep_their_bases():
    for name, bases in RELEASED["errors"].items():
        assert set(bases) <= {base.__name__ for base in getattr(collage, name).__mro__}


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_commands_flags(command):
    assert set(RELEASED["commands"][command]) <= set(interface.flags(main, command))


def test_yaml_keys():
    assert set(RELEASED["yaml"]) <= set(interface.yaml_keys())


def test_entry_points_and_extras():
    assert set(RELEASED["packaging"]) <= set(interface.packaging())
