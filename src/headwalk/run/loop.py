"""The one batch loop, behind `profile` and every experiment. However it ends, what it had finished is kept."""

import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from headwalk.data.running import inference
from headwalk.hosts import Host
from headwalk.signals import ENDING_SIGNALS, Guarded, shielded

R = TypeVar("R")
T = TypeVar("T")


def over_batches(
    host: Host,
    batches: Iterable[T],
    each: Callable[[T], None],
    result: Callable[[bool], R | None],
    around: Callable[[Callable[[], None]], None] = operator.call,
) -> R:
    """Call `each` on every batch in eval mode, within `around(loop)`, and return `result(interrupted)`.

    Whatever stops the run, be it an error, Ctrl-C or a scheduler's signal, is raised with what had finished as its
    `partial_report`. `result` gives None only if nothing had finished.
    """
    is_done = False
    kept: R | None = None

    def loop() -> None:
        for batch in batches:
            each(batch)

    @shielded
    def salvage(error: BaseException) -> None:
        nonlocal kept
        if is_done and isinstance(error, Exception):
            # Making the result is what failed.
            kept = getattr(error, "partial_report", None)
            return
        with suppress(Exception):
            kept = result(not is_done)

    with Guarded(signals=ENDING_SIGNALS):
        try:
            with inference(host):
                around(loop)
            is_done = True
            whole = result(False)
            assert whole is not None
            return whole
        except BaseException as error:
            try:
                salvage(error)
            except (KeyboardInterrupt, SystemExit) as later:
                # A launcher passes on a second signal just after the first.
                _carry(later, kept)
                raise
            _carry(error, kept)
            raise


def _carry(error: BaseException, kept: object) -> None:
    vars(error)["partial_report"] = kept
    if kept is not None and isinstance(error, KeyboardInterrupt):
        error.add_note("What had finished is this exception's partial_report: sys.last_value.partial_report.")
