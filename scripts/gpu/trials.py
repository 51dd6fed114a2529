"""Schedules that `tvm-tuned` might try, drawn with no timing."""

from unittest import mock

from collage.backends.registry import UNTUNED
from collage.backends.tuned import Tuned, search, tuner, workload
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.candidates.offers import Candidate


def drawn(catalog: Catalog) -> list[Candidate]:
    """A trial of each of the largest groups that fuse something, as the tuner would build it."""
    untuned, target, trials = catalog.backend(UNTUNED), catalog.target, []
    for match in tuner.fused_groups(catalog, catalog.allowed(Tuned.name)):
        if len(match.group.indices) > 1:
            subject = workload.subject(untuned, match, target)
            with mock.patch.multiple(search, _POPULATION=4, _GENERATIONS=1):
                (record,) = search.Search(
                    workload.function(match.group, subject), target, 0
                ).propose(1)
            trials.append(Candidate(Tuned(), match, record.variant(subject)))
    return trials
