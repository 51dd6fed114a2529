"""Finding the groups at fault in a module that has failed its final check."""

from collections.abc import Sequence

from collage.errors import CheckError
from collage.optimizer.lower.steps import Piece
from collage.optimizer.measure.isolation import TrialRunner
from collage.optimizer.measure.trials import TrialMaker
from collage.runtime.spec import Arrays


def blame(
    pieces: Sequence[Piece],
    samples: Sequence[Arrays],
    fault: str,
    maker: TrialMaker,
    runner: TrialRunner,
) -> dict[Piece, str]:
    """The pieces that are wrong on any sample or, if none is, the least accurate. Each with why."""
    errors, reasons = dict.fromkeys(pieces, 0.0), {}
    for sample in samples:
        values = maker.values(sample, errors)
        for piece in errors:
            outcome = runner.check({piece: maker.of_piece(piece, values, {})})[piece]
            errors[piece] = max([errors[piece], *outcome.errors.values()])
            if outcome.fault:
                reasons[piece] = f"in the final check, {outcome.fault}"
    if reasons:
        return reasons
    if not any(errors.values()):
        raise CheckError(f"The built module failed its check, and no group is at fault: {fault}")
    worst = max(errors, key=errors.__getitem__)
    return {worst: f"it was the least accurate group of a module with {fault}"}
