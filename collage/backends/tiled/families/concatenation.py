"""Concatenation along the innermost axis. Parts that are made for it alone cost no copy."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from collage.backends.api import Argument, Family, Match, Refusal, Variant
from collage.backends.shared.numbers import Expr
from collage.backends.shared.rules import among, anchored
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter, Recipe, Sink
from collage.backends.tiled.codegen.writer import Pointer
from collage.backends.tiled.offering import in_float32
from collage.graph import layout
from collage.graph.graph import op_name, shape_of
from collage.graph.group import Group
from collage.targets.cpu.target import CpuTarget

Parts = list[tuple[Argument, int]]
_CHOICES = 2  # of variants for the makers: all their first, all their second


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group = match.group
    for frame, parts, epilogue in _readings(group):
        write = functools.partial(_write, parts, {}, epilogue, cpu.lanes)
        yield frame.variant("", [*(part for part, _ in parts), *epilogue.arguments], write)


def _makers(joining: Match, matches: Iterable[Match]) -> list[Match]:
    """The longest of `matches` behind each part that nothing else reads."""
    graph, node = joining.group.graph, joining.group.nodes[0]
    later = {name for other in joining.group.nodes[1:] for name in other.inputs}
    found = {}
    for match in sorted(matches, key=lambda match: len(match.group.indices)):
        name, *others = match.group.outputs
        if not others and node.inputs.count(name) == 1 and name not in graph.results | later:
            if graph.consumers[name] == [node.index]:
                found[name] = match
    return list(found.values())


def _in_place(merged: Match, cpu: CpuTarget) -> Iterator[Variant]:
    """The last member is the concatenation. Each of the others writes straight into its place."""
    *others, joining = merged.members
    for frame, parts, epilogue in _readings(joining.group):
        whole = Frame(merged.group, frame.form)
        choices: dict[Argument, list[Recipe]] = {}
        for match in others:
            assert match.family
            choices[match.group.outputs[0]] = [
                recipe
                for variant in match.family.variants(match, cpu, None)
                for recipe in [variant.settings]
                if _fits(recipe.frame, whole) and recipe.forms == recipe.frame.layouts
                if not (recipe.needs or variant.assumes)
            ]
        if not all(choices.values()):
            continue
        for rank in range(min(_CHOICES, max(map(len, choices.values())))):
            chosen = {name: own[min(rank, len(own) - 1)] for name, own in choices.items()}
            arguments = [argument for recipe in chosen.values() for argument in recipe.arguments]
            arguments += [*(part for part, _ in parts if part not in chosen), *epilogue.arguments]
            write = functools.partial(_write, parts, chosen, epilogue, cpu.lanes)
            guards = any(recipe.guards for recipe in chosen.values())
            yield whole.variant(f"choice {rank + 1}", arguments, write, guards=guards)


def _fits(own: Frame, whole: Frame) -> bool:
    same = all(own.layouts[name] == whole.layouts[name] for name in own.group.inputs)
    return same and layout.axes(own.form, len(own.shape)) == layout.axes(whole.form, len(own.shape))


def _readings(group: Group) -> list[tuple[Frame, Parts, Epilogue]]:
    """For each layout in which the joined axis is innermost: the parts, and what follows."""
    found, why = [], "its axis is not the innermost in any layout"
    for form in (layout.PLAIN, layout.CHANNELS_LAST):
        frame = Frame(group, form)
        anchor, call = frame.find("relax.concat")
        axis = int(call.attrs.axis) % len(frame.shape)
        if op_name(call.args[0]) != "Tuple":
            raise Refusal("its parts are not listed one by one")
        if layout.axes(form, len(frame.shape))[-1] != axis:
            continue
        why = "its parts and its result cannot all have the layout in which its axis is innermost"
        parts = [(frame.operand(part), shape_of(part)) for part in call.args[0].fields]
        lie_alike = all(
            frame.strides(part, shape) == layout.strides(shape, form) or not layout.differ(shape)
            for part, shape in parts
        )
        if lie_alike and form == frame.layouts[frame.output]:
            found.append(
                (frame, [(p, int(shape[axis])) for p, shape in parts], frame.epilogue(anchor))
            )
    if not found:
        raise Refusal(why)
    return found


def _write(
    parts: Parts, made: dict[Argument, Recipe], epilogue: Epilogue, lanes: int, k: KernelWriter
) -> None:
    def place(offset: int, row: Expr, column: Expr, vector: Expr) -> None:
        epilogue.store(k, row, offset + column, vector)

    def copy(source: Pointer, offset: int, row: Expr, column: Expr, count: int) -> None:
        place(offset, row, column, (source + column).load(count))

    copied, offset = [], 0
    for part, width in parts:
        if isinstance(part, str) and part in made:
            made[part].write(k.plugged(sinks={part: Sink(functools.partial(place, offset))}))
        else:
            copied.append((part, width, offset))
        offset += width
    if copied:
        with k.parallel(math.prod(epilogue.shape) // epilogue.columns) as row:
            for part, width, offset in copied:
                k.vectors(width, lanes, functools.partial(copy, k[part] + row * width, offset, row))


def _merges(matches: Sequence[Match]) -> Iterator[tuple[str, Sequence[Match]]]:
    ending: dict[str, list[Match]] = defaultdict(list)
    for match in (match for match in matches if match.rule):
        ending[match.group.outputs[0]].append(match)
    for match in (match for match in matches if match.family is FAMILY):
        behind = [other for name in match.group.inputs for other in ending[name]]
        if members := _makers(match, behind):
            yield "concat_in_place", [*sorted(members, key=lambda m: m.group.indices), match]


_RULE = anchored("concatenation", among(["relax.concat"]))
FAMILY = Family(in_float32(variants), rules=[_RULE])
IN_PLACE = Family(in_float32(_in_place), merges=_merges)
