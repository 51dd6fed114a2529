"""About how long optimizing will take from an empty cache, before anything has been measured."""

from collage.backends.api import Engine
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.placement import shortlist
from collage.runtime import host, timing
from collage.settings.options import Options

# Fitted to the models of docs/performance.md.
_START_SECONDS = 4.0
_COMPILE_SECONDS = {False: 0.15, True: 1.5}  # a kernel on one core, by whether it is a GPU's
_MEASURE_SECONDS = 0.17  # a candidate, with its checks and conversions
_SECONDS_A_GIGABYTE = 55.0  # of weights: loading them into the reference, engines and races
_CALLS = 130  # of the whole model, in all its races
_OF_THE_PEAK = 0.7  # what a model reaches of the yardstick's rate
_SECONDS_A_TRIAL = 1.0
VERDICT_SECONDS = 6.0


def seconds(catalog: Catalog, options: Options) -> float:
    graph, target = catalog.graph, catalog.target
    listed, more = catalog.candidates, 0
    if options.search != "evolution" and shortlist.applies(catalog):
        listed = [*shortlist.firsts(catalog), *(c for c in listed if c.precision)]
        more = shortlist.WAVES * shortlist.WAVE * 2 // 3
    distinct = {candidate.identity: candidate for candidate in listed}.values()
    kernels = more + sum(not isinstance(each.backend, Engine) for each in distinct)
    compiling = kernels * _COMPILE_SECONDS[target.asynchronous] / min(host.cores(), 8)
    rate = _OF_THE_PEAK * target.threads * timing.YARDSTICK_WORK / (timing.yardstick() / 1e3)
    call = 0.0 if target.asynchronous else sum(node.work for node in graph.nodes) / rate
    weights = sum(array.nbytes for array in graph.constants.values()) / 1e9
    points = max((len(symbol.points) for symbol in graph.model.symbols if symbol.given), default=1)
    at_each_size = (more + len(distinct)) * _MEASURE_SECONDS + _CALLS * call
    at_each_size += weights * _SECONDS_A_GIGABYTE
    searching = options.time_budget * (options.search == "evolution")
    tuning = (options.tune_trials or 0) * _SECONDS_A_TRIAL
    return _START_SECONDS + compiling + points * at_each_size + searching + tuning
