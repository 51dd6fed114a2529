"""Why a backend does not run a node, as the page says it."""

import functools
import re

import generated_report
import priced_backends
import pytest
from models import normal, optimized, parse
from page_reading import answers, mixed, search, section, words


def test_every_node_has_a_true_answer_for_every_backend(tab, show):
    report = show(report=mixed(pinned=False))
    homes = {node: group["backend"] for group in report["groups"] for node in group["nodes"]}
    said = {node: answers(tab, node) for node in homes}
    for node, own in said.items():
        assert own.keys() == {"tvm", "tvm-tiled", "onednn", "onnxruntime"}
        assert [name for name in own if own[name].endswith(" runs this node.")] == [homes[node]]
        assert re.match("ONNX Runtime (runs|was timed on .*: .*s, against)", own["onnxruntime"])
    for name in ("tvm-tiled", "onednn"):
        assert said["the_gather"][name].startswith(f"{name} has no pattern for Gather")
    assert re.match("onednn (runs|was timed on a 2-node group)", said["the_relu"]["onednn"])
    assert "is only used where another backend cannot be" in said["the_conv"]["tvm"]
    refusal = said["the_reducemean"]["tvm-tiled"]
    assert refusal.startswith("tvm-tiled refused this node: it takes a mean only inside a group")
    assert refusal.endswith("rows of 6 end as rows of 1. the_reducemean")
    tab.click("text=← Overview")
    assert "the_reducemean" in words(section(tab, "Refusals"))


def test_pins_are_given_as_the_reason_only_where_a_backend_could_run_the_node(tab, show):
    show(report=mixed(pinned=True))
    relu, gather = answers(tab, "the_relu"), answers(tab, "the_gather")
    assert relu["tvm-tiled"] == "tvm-tiled runs this node, as --pin asked."
    assert relu["onednn"] == "onednn can run this node, but --pin asked for tvm-tiled."
    assert gather["onnxruntime"] == "ONNX Runtime can run this node, but --pin asked for tvm."
    assert "has no pattern for Gather" in gather["onednn"]


def test_a_rival_is_set_against_the_groups_that_it_would_replace(tab, show):
    report = generated_report.report(generated_report.cells(20), group_size=2)
    for group in report["groups"]:
        group.update(backend="tvm-tiled", cost_ms=2.0, alternatives=[])
    timed = [("onnxruntime", "3-12", 9.0), ("onnxruntime", "4-11", 12.2), ("onednn", "7-8", 1.0)]
    timed += [("tvm", "6", 1.5), ("tvm", "7", 1.75)]
    report["timed"] = [{"backend": name, "nodes": at, "cost_ms": ms} for name, at, ms in timed]
    total = {"backend": "tvm", "nodes": "6-7", "parts": 2, "helpers": {}, "cost_ms": 3.25}
    report["groups"][3]["totals"] = [total]
    names = [node["name"] for node in report["graph"]["nodes"]]
    report["rejected"] = [
        {"backend": "onednn", "variant": "", "nodes": names[5:7], "reason": "hung"}
    ]
    show(report=report)
    said = answers(tab, "node_7")
    assert said["onnxruntime"] == (
        "ONNX Runtime was timed on an 8-node region that includes this node: 12.2 ms, "
        "against 8.00 ms for the chosen groups."
    )
    assert "in 2 parts: 3.25 ms in all, against 2.00 ms for the chosen group." in said["tvm"]
    assert said["onednn"].endswith("4.00 ms for the chosen groups, which also run 2 other nodes.")
    assert answers(tab, "node_6")["onednn"] == (
        f"onednn failed on a group that includes this node: hung. {names[5]} {names[6]}"
    )


@functools.cache
def far_behind():
    model = parse("g (float[4] x) => (y) { first = Tanh(x)  second = Cos(first)  y = Sin(second) }")
    backends = [priced_backends.Fusing(), priced_backends.Single()]
    return optimized(model, {"x": normal(4)}, backends=backends, threads=1).report


def test_no_flag_is_blamed_where_every_baseline_is_far_behind(tab, show):
    report = show(report=far_behind())
    assert (report["baselines"], report["far_behind"].keys()) == ({}, {"fusing", "single"})
    alone = words(section(tab, "backend alone"))
    assert re.search(r"Too slow to race.*: fusing \(.*\), single", alone) and "--p" not in alone
    for node in ("first", "second"):
        assert "--p" not in " ".join(answers(tab, node).values())


@pytest.mark.parametrize("replayed", [False, True])
def test_an_untimed_backend_blames_placement_only_in_a_replay(tab, show, replayed):
    report = generated_report.report([[-1], [0]]) | {"baselines": {}, "far_behind": {"onednn": 9.0}}
    report["reasons"]["replayed"] = replayed
    for group in report["groups"]:
        group["backend"] = "tvm"
    show(report=report)
    why = ". Its costs on the rest of the model put it far behind."
    why = ", since --placement was given." if replayed else why
    assert answers(tab, "node_1")["onednn"].endswith(f"but was not timed here{why}")


def test_a_backend_that_needs_several_parts_for_a_group_has_their_total(tab, show):
    show(report=far_behind())
    tab.click("#groups")  # a group that holds most of the model opens as its nodes
    search(tab, "#0")
    assert words(tab.locator("[data-backend=single]")) == (
        "single was timed on all 2 nodes of this group, in 2 parts: 500 ms in all, "
        "against 1.00 ms for the chosen group."
    )


def test_a_region_has_a_failure_first_and_then_one_total(tab, show):
    report = generated_report.report([[i - 1] for i in range(130)], group_size=62)
    region, failed = report["groups"][0], report["graph"]["nodes"][15]["name"]
    total = {"backend": "tvm-tiled", "nodes": "0-61", "parts": 62, "helpers": {"tvm": 1}}
    region.update(backend="onnxruntime", cost_ms=4.0, totals=[total | {"cost_ms": 9.0}])
    report["timed"] = [
        {"backend": "tvm-tiled", "nodes": str(i), "cost_ms": 0.1} for i in range(62) if i != 15
    ]
    report["rejected"] = [
        {"backend": "tvm-tiled", "variant": "", "nodes": [failed], "reason": "it crashed"}
    ]
    show(report=report)
    search(tab, "#0")
    assert [words(each) for each in tab.locator("[data-backend=tvm-tiled] .answer").all()] == [
        f"tvm-tiled failed on this node: it crashed. {failed}",
        "tvm-tiled was timed on all 62 nodes of this group, in 62 parts, with tvm on 1 node: "
        "9.00 ms in all, against 4.00 ms for the chosen group.",
    ]
    said = answers(tab, "node_40")["tvm-tiled"]
    assert said.startswith("tvm-tiled failed on another node of this group: it crashed.")


def test_a_rival_that_looks_faster_says_why_it_lost(tab, show):
    causes = [
        (
            {"cause": "overheads", "ms": 3.0},
            "needs here, the model would take 3.00 ms longer",
        ),
        ({"cause": "race", "ms": 9.0, "chosen": 8.0}, "lost a race: 9.00 ms, against 8.00 ms"),
        ({"cause": "race", "ms": 7.9, "chosen": 8.0}, "too small a gain"),
        ({"cause": "error", "error": 0.02, "chosen": None}, "an error of 0.02, against none"),
        ({"cause": "unraced", "share": 0.002}, "0.2% of the time, which is too little"),
        ({"cause": "sizes", "share": 0.2}, "20% of the time at this size"),
        ({"cause": "replayed"}, "--placement was given"),
        ({"cause": "barred"}, "A --pin rules it out"),
        ({"cause": "copies"}, "copy a stream's cache"),
        ({"cause": "unfit"}, "does not fit between the groups"),
        (None, "from an earlier version"),
    ]
    report = generated_report.report([[i - 1] for i in range(len(causes))])
    for group, (lost, _) in zip(report["groups"], causes, strict=True):
        group.update(backend="tvm", cost_ms=2.0)
        group["alternatives"][0].update(backend="onednn", cost_ms=1.0, lost=lost)
    show(report=report)
    for number, (_, why) in enumerate(causes):
        tab.fill("#search", f"#{number}")
        assert why in tab.inner_text(".rival .why")
        assert why in tab.inner_text("[data-backend=onednn]")
