"""Reports as text. Names come from users' models, so they are never read as markup or escapes."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from collage.backends.registry import BUILT_IN
from collage.optimizer.report import verdict
from collage.runtime.sizes import Bounds
from collage.runtime.spec import TensorSpec

Report = dict[str, Any]

_ON_CPU, _ON_DEVICE = "{target}, {threads} threads, {precision}", "{target}, {device}, {precision}"


def printable(text: object) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def ms(value: float) -> str:
    return f"{value:.3g} ms" if value < 100 else f"{value:.0f} ms"


def latency(times: dict[str, float]) -> str:
    return f"{ms(times['p50'])} (p90 {ms(times['p90'])}, p99 {ms(times['p99'])})"


def summary(report: Report, *extra: tuple[str, str]) -> str:
    environment, groups = report["environment"], report["groups"]
    if any("rounding" in group for group in groups):
        environment = environment | {"precision": "placed precision"}
    rows = [
        (
            "Target",
            (_ON_CPU if environment["target"] == "cpu" else _ON_DEVICE).format_map(environment),
        ),
        *_races(report),
    ]
    if "ranges" in report:
        rows.append(
            ("Ranges", f"{_ranges(report)}; the rows below are for the first of these sizes:")
        )
        rows += [("", _point(point)) for point in report["points"]]
    rows += _cases(report) + _rewrites(report)
    times: dict[str, float] = defaultdict(float)
    for group in groups:
        times[group["backend"]] += group["cost_ms"]
    counts, total = Counter(group["backend"] for group in groups), sum(times.values()) or 1.0
    for index, (name, time) in enumerate(sorted(times.items(), key=lambda item: -item[1])):
        share = f"{name}: {time / total:.0%} of the time, in {counts[name]} of {len(groups)} groups"
        rows.append(("" if index else "Placement", share))
    if not report["exact"]:
        rows.append(("", "the graph is very wide, so the search kept only its best states"))
    rows.append(("Needs", _needs(report)))
    rows += _budget(report) if "budget" in report else []
    if not any(
        "rounding" in group
        for placed in report.get("placements", [report])
        for group in placed["groups"]
    ):
        error, allowed = max(report["max_error"].values()), report["tolerance"]["rtol"]
        limit = f"{allowed:.1e} allowed".replace(".0e", "e")
        limit = "no close check was possible" if "unchecked" in report["tolerance"] else limit
        rows.append(("Largest error", f"{error:.1e} ({limit}), against {report['reference']}"))
    counted = f"{report['measured']} measured, {report['cached']} from the cache"
    rows.append(("Candidates", f"{counted}, in {report['optimize_seconds']:.0f} s"))
    return f"{printable(verdict.line(report))}\n\n{table([*rows, *_notes(report), *extra])}"


def backends_in(report: Report) -> set[str]:
    """Of all a module's placements."""
    reports = [report, *report.get("branches", ())]
    placements = [each for own in reports for each in own.get("placements") or [own]]
    return {group["backend"] for each in placements for group in each["groups"]}


def _needs(report: Report) -> str:
    used = backends_in(report)
    names = [name for own in sorted(used & BUILT_IN.keys()) for name in BUILT_IN[own].packages]
    names += [f"what the plug-in {name} calls" for name in sorted(used - BUILT_IN.keys())]
    return f"{', '.join(names) or 'no engine or library'} at run time"


def _races(report: Report) -> list[tuple[str, str]]:
    """Times stand together only if they are from one race."""
    rows = [("Latency", latency(report["latency_ms"]))]
    if found := report.get("speedup"):
        times = sorted(found["engines"].items(), key=lambda engine: engine[1])
        mean = f", for the mean of your {n} calls" if (n := found.get("calls", 0)) > 1 else ""
        rows = [("Latency", f"this module: {ms(found['ms'])}{mean}")]
        wide = verdict.rivals_precision(report)
        rows += [("", f"{verdict.ENGINES[name]}{wide}: {ms(time)}") for name, time in times]
        rows += [("", f"{verdict.ENGINES[name]}: {why}") for name, why in found["left_out"].items()]
        for index, part in enumerate(found.get("parts", ())):
            text = f"{part['calls'] / found['calls']:.0%} with {part['when']}: {ms(part['ms'])}, "
            text += f"{part['median']:.2f} times the speed of {verdict.ENGINES[part['over']]}"
            rows.append(("" if index else "Your calls", text))
    own = report.get("search", {}).get("winner_ms") or report["latency_ms"]["p50"]
    slower = [(time / own, name, "") for name, time in report["baselines"].items()]
    slower += [
        (time / own, name, ", by its costs: it was not raced")
        for name, time in report.get("far_behind", {}).items()
        if not (found and name in found["engines"])
    ]
    for index, (ratio, name, remark) in enumerate(sorted(slower)):
        text = f"{name} alone: {ratio:.{2 if ratio < 10 else 0}f} times the module's time{remark}"
        rows.append(("" if index else "Baselines", text))
    return rows


def _point(point: Report) -> str:
    sizes = ", ".join(f"{name}={size}" for name, size in point["sizes"].items())
    timed = ms(point["ms"]) if point["ms"] else "not timed"
    if found := point.get("speedup"):
        engine = verdict.ENGINES[found["over"]]
        timed = f"{ms(found['ms'])}, {found['median']:.2f} times the speed of {engine}"
    return f"{sizes}: {timed}, on placement {point['placement']}"


def _cases(report: Report) -> list[tuple[str, str]]:
    """What the module takes for granted, which branches it has, and what a stream keeps."""
    rows = [("Fixed", f"{name}={json.dumps(v)}") for name, v in report.get("fixed", {}).items()]
    if "when" in report:
        rows.append(("Built for", f"{report['when']}: the rows below are for this one"))
        rows += [("", f"{b['when']}: {ms(b['latency_ms']['p50'])}") for b in report["branches"]]
    if kept := [each["state"] for each in (report, *report.get("branches", ())) if "state" in each]:
        count, in_place = len(kept[0]["pairs"]), max(len(each["in_place"]) for each in kept)
        rows.append(("State", f"a stream keeps {count} values, {in_place} of them in place"))
    return rows


def _rewrites(report: Report) -> list[tuple[str, str]]:
    """Those that are used, or that the model has the pattern of, in every branch."""
    texts = []
    for branch in (report, *report.get("branches", ())):
        where = "" if branch is report else f", for {branch['when']}"
        for each in (r for r in branch.get("rewrites", ()) if r["used"] or r.get("matched")):
            raced = f"{each['speedup']:.2f} times as fast" if "speedup" in each else ""
            why = ", ".join(filter(None, [raced, each.get("reason")]))
            texts.append(f"{each['name']}{where}: {'used' if each['used'] else 'not used'}, {why}")
    if found := report.get("could_read"):
        flags = " ".join(f"--read {shlex.quote(each)}" for each in found["read"])
        texts.append(
            f"if your program ignores the padded positions, {flags} would make this about "
            f"{found['speedup']:.1f} times as fast"
        )
    return [("" if index else "Rewrites", text) for index, text in enumerate(texts)]


def _budget(report: Report) -> list[tuple[str, str]]:
    budget, groups = report["budget"], report["groups"]
    times: dict[str, float] = defaultdict(float)
    for group in groups:
        times[group["precision"]] += group["cost_ms"]
    counts, total = Counter(group["precision"] for group in groups), sum(times.values()) or 1.0
    formats = [
        f"{name}: {time / total:.0%} of the time, in {counts[name]} of {len(groups)} groups"
        for name, time in sorted(times.items(), key=lambda item: -item[1])
    ]
    found = f"{budget['error']:.3g} ({budget['max_error']:g} allowed)"
    measure = (
        f"by {budget.get('metric_name') or 'your metric'}" if budget["metric"] else "relative L2"
    )
    # The curve is for one call, and the summary's latency is that of the race.
    scale = race["ms"] / report["latency_ms"]["p50"] if (race := report.get("speedup")) else 1.0
    others = [
        f"--max-error {point['least_budget']:.2g}: about {ms(point['ms'] * scale)}"
        for point in budget["curve"]
        if point["least_budget"] and not point["chosen"]
    ]
    shown = others[:: max(len(others) // 3, 1)][:3][: len(others) - 1] + others[-1:]
    return [
        *(("" if index else "Formats", text) for index, text in enumerate(formats)),
        ("Error", f"{found}, {measure} on {budget['held_out']} held-out calls"),
        *(
            ("" if index else "Other budgets", text)
            for index, text in enumerate(dict.fromkeys(shown))
        ),
    ]


def _ranges(report: Report) -> str:
    steps, ranges = report.get("steps", {}), report["ranges"].items()
    return ", ".join(
        f"{n}={Bounds(low, high, '', 0, steps.get(n, 1))}" for n, (low, high) in ranges
    )


def _notes(report: Report) -> list[tuple[str, str]]:
    return [("Note", note) for note in report.get("notes", ())]


def inspection(report: Report, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> str:
    ports = [("Input", f"{spec.name}: {spec.describe()}") for spec in inputs]
    ports += [("Output", f"{spec.name}: {spec.describe()}") for spec in outputs]
    rows = [
        (g["id"], g["backend"], g["pattern"], g["variant"], ms(g["cost_ms"]), _span(g["nodes"]))
        for g in report["groups"]
    ]
    parts = [
        summary(report, *ports),
        table([("id", "backend", "pattern", "variant", "cost", "nodes"), *rows]),
    ]
    return "\n\n".join(parts + _rejections(report))


def listing(report: Report, each_candidate: bool = False) -> str:
    """A dry run's summary, after a row for each backend or else for each candidate."""
    counted = f"{len(report['candidates'])}, all unmeasured: some may be slow or wrong"
    totals = [
        ("Target", report["target"]),
        *([("Ranges", _ranges(report))] if "ranges" in report else []),
        ("Candidates", counted if each_candidate else f"{counted}. --list shows them"),
        (
            "Optimizing",
            f"would take about {_duration(report['estimated_seconds'])} from an empty cache",
        ),
        ("Left to untuned TVM", _span(report["fallback"], 8) or "nothing"),
        ("Only an engine can take", f"{report['engine_only_share']:.0%} of the work"),
        *(("Unconfirmed", f"{name}: {why}") for name, why in report["unconfirmed"].items()),
        *_notes(report),
    ]
    offered = _candidates(report) if each_candidate else _offers(report)
    return "\n\n".join([offered, *_rejections(report), table(totals)])


def _offers(report: Report) -> str:
    nodes: dict[str, set[str]] = defaultdict(set)
    for candidate in report["candidates"]:
        nodes[candidate["backend"]].update(candidate["nodes"])
    counts, total = Counter(c["backend"] for c in report["candidates"]), len(report["supports"])
    rows = [(name, counts[name], f"{len(own)} of {total}") for name, own in nodes.items()]
    return table([("backend", "candidates", "nodes"), *rows])


def _candidates(report: Report) -> str:
    variants = Counter(
        (c["backend"], c["pattern"], tuple(c["nodes"])) for c in report["candidates"]
    )
    doubts = report["unconfirmed"]
    rows = [
        (name, f"{pattern} (unconfirmed)" if name in doubts else pattern, count, _span(nodes, 24))
        for (name, pattern, nodes), count in variants.items()
    ]
    return table([("backend", "pattern", "variants", "nodes"), *rows])


def _duration(seconds: float) -> str:
    return f"{max(5 * round(seconds / 5), 5)} s" if seconds < 100 else f"{seconds / 60:.0f} minutes"


def backends(rows: list[dict[str, Any]]) -> str:
    lines = [
        (
            r["name"],
            ",".join(r["targets"]),
            r["summary"],
            _usable(r),
        )
        for r in rows
    ]
    return table([("backend", "targets", "what it is", "usable"), *lines])


def _usable(row: dict[str, Any]) -> str:
    if not row["usable"]:
        return f"no: {row['reason']}"
    limits = "".join(f"; not on {name}: {why}" for name, why in row["unusable_on"].items())
    return f"yes, {row['version']}{limits}"


def benchmark(result: dict[str, Any]) -> str:
    rows = [("Threads", str(result["threads"])), ("Latency", latency(result["latency_ms"]))]
    for name, peer in result.get("peers", {}).items():
        claim = f"{ms(peer['ms'])}: Collage runs at {peer['speedup']:.2f} times its speed"
        rows.append((name, f"{claim}, relative error {peer['relative_error']:.1e}"))
    rows += [(name, f"left out: {why}") for name, why in result.get("left_out", {}).items()]
    if "profile" not in result:
        return table(rows)
    profile = result["profile"]
    total = f"{ms(profile['ms'])} in all, where their costs add up to {ms(profile['predicted_ms'])}"
    method = f"medians of {profile['runs']} runs, less {ms(profile['overhead_ms'])} each for timing"
    rows += [("Steps", total), ("", method)]
    rows += [("Written", result["trace"])] if "trace" in result else []
    return "\n\n".join([*_profile(profile), table(rows)])


def _profile(profile: dict[str, Any]) -> list[str]:
    def figures(*steps: dict[str, Any]) -> tuple[str, ...]:
        time, cost = (sum(step[key] for step in steps) for key in ("ms", "predicted_ms"))
        ratio = f"{time / cost:.2f}" if time and cost else ""
        return ms(time), f"{time / (profile['ms'] or 1.0):.1%}", ms(cost), ratio

    rows, backends = [], defaultdict(list)
    for step in profile["steps"]:
        if step["kind"] == "group":
            head, what = (step["id"], step["backend"], step["pattern"]), _span(step["nodes"])
        else:
            head, what = ("", "conversion", f"{step['from']} to {step['to']}"), step["value"]
        rows.append((*head, *figures(step), what))
        backends[head[1]].append(step)
    columns = ("measured", "share", "predicted", "ratio")
    ranked = sorted(backends.items(), key=lambda item: -sum(step["ms"] for step in item[1]))
    totals = [(name, len(steps), *figures(*steps)) for name, steps in ranked]
    return [
        table([("id", "backend", "pattern", *columns, "nodes"), *rows]),
        table([("backend", "steps", *columns), *totals]),
    ]


def _rejections(report: Report) -> list[str]:
    reasons = Counter((row["backend"], row["reason"]) for row in report["rejected"])
    rows = [(name, count, reason) for (name, reason), count in reasons.most_common(12)]
    return [table([("rejected on", "times", "reason"), *rows])] if rows else []


def _span(names: Sequence[str], most: int = 2) -> str:
    if len(names) <= most:
        return ", ".join(names)
    return f"{names[0]} ... {names[-1]} ({len(names)} nodes)"
