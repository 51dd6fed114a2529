"""`collage experiment`: run the contests that are not yet done, here or on a cluster."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from collage.api.config import file as config_file
from collage.backends.registry import BUILT_IN
from collage.errors import CollageError, UsageError
from collage.optimizer.report import terminal
from collage.settings.options import Options
from collage.tools.experiments import results
from collage.tools.experiments.build import OK
from collage.tools.experiments.logs import Logs
from collage.tools.experiments.matrix import Contest, expand
from collage.workers.progress import Progress

Ended = Iterator[tuple[Contest, dict[str, Any]]]

_NO_PLOTS = 'No plots: pip install "collage[plot]", and the same command draws them.'


def run(config: Path, folder: Path, cluster: str | None) -> str:
    """Gives the table of results. It raises only if no cell at all has worked."""
    file = config_file.read(config)
    contests, progress = expand(file), Progress(True)
    cluster = Options.parse(cluster=file.settings.cluster if cluster is None else cluster).cluster
    logs = Logs(folder, file.settings.title or config.stem)
    with logs.claimed():
        logs.write_settings(file.settings)
        logs.write_results(contests)
        due = [contest for contest in contests if not _done(logs.recall(contest))]
        if done := sum(len(contest.cells) for contest in contests if contest not in due):
            progress.say(f"{done} cells are done already. Use another -o to measure them again.")
        try:
            ending = _on_cluster(due, cluster, progress) if cluster else _here(due, logs, progress)
            for contest, result in ending:
                logs.remember(contest, result)
                logs.write_results(contests)
                if _done(result):
                    shutil.rmtree(logs.builds(contest), ignore_errors=True)
        except KeyboardInterrupt:
            progress.say("The same command resumes the experiment.")
            raise
        rows = logs.write_results(contests)
        if not logs.write_plots(rows):
            progress.say(_NO_PLOTS)
    cells = [row for row in rows if row["kind"] == "cell"]
    counts = Counter(row["status"] for row in cells)
    if not counts[OK]:
        kind = UsageError if all(row.get("fixable") for row in cells) else CollageError
        raise kind(f"No cell worked; see {folder / 'results.md'}. The first: {cells[0]['reason']}")
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    return f"{terminal.table(results.table(rows))}\n\nCells: {tally}. Written to {folder}"


def _done(result: dict[str, Any] | None) -> bool:
    """A cell that did not work is tried again, since its cause may have been put right."""
    if result is None:
        return False
    return all(row["status"] == OK for row in result["rows"] if row["kind"] == "cell")


def _here(due: Sequence[Contest], logs: Logs, progress: Progress) -> Ended:
    from collage.tools.experiments import contest as running

    for number, contest in enumerate(due, 1):
        progress.say(terminal.printable(f"[{number}/{len(due)}] {contest.label}"))
        logs.builds(contest).mkdir(exist_ok=True)
        yield contest, running.run(contest, logs.builds(contest), progress.say)


def _on_cluster(due: Sequence[Contest], address: str, progress: Progress) -> Ended:
    """A task is a whole contest, because its cells must take turns on one device."""
    if not due:
        return
    from collage.tools.experiments import contest as running
    from collage.workers.cluster import Cluster

    with Cluster(address, _target(due)) as cluster:
        for number, (index, result) in enumerate(cluster.map(running.run_on_worker, due), 1):
            contest = due[index]
            progress.say(terminal.printable(f"[{number}/{len(due)}] {contest.label} has ended"))
            failed = isinstance(result, BaseException)
            yield contest, running.lost(contest, result) if failed else result


def _target(contests: Sequence[Contest]) -> str | None:
    """The kind of device that the cells ask for, if they agree on one."""
    options = [cell.options for contest in contests for cell in contest.cells]
    names = {name for given in options for name in given["backends"] or ()}
    offered = {BUILT_IN[name].targets for name in names & BUILT_IN.keys()}
    needed = {targets[0] for targets in offered if len(targets) == 1}
    return options[0]["target"] or (needed.pop() if len(needed) == 1 else None)
