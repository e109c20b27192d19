"""The one batch loop, behind `profile` and every experiment. However it ends, what it had finished is kept."""

import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from headwalk.errors import warn
from headwalk.hosts import Host
from headwalk.inputs.running import inference
from headwalk.signals import Guarded, shielded, stopping_like_ctrl_c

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

    Ctrl-C or a scheduler's signal returns what had finished. Any error carries that as `partial_report`.
    `result` gives None only if nothing had finished.
    """
    is_done = False
    kept: list[R | None] = [None]

    def loop() -> None:
        for batch in batches:
            each(batch)

    @shielded
    def salvage() -> None:
        kept[0] = result(not is_done)

    with Guarded(stopping_like_ctrl_c):
        try:
            with inference(host):
                around(loop)
            is_done = True
            whole = result(False)
            assert whole is not None
            return whole
        except KeyboardInterrupt:
            # A launcher passes on a second signal just after the first.
            with suppress(KeyboardInterrupt):
                salvage()
            if kept[0] is None:
                raise
            warn(
                "Interrupted, but every input had finished, so the result is whole."
                if is_done
                else "Interrupted: the result covers the inputs that had finished."
            )
            return kept[0]
        except BaseException as error:
            if not is_done:
                with suppress(Exception, KeyboardInterrupt):
                    salvage()
            if not is_done or getattr(error, "partial_report", None) is None:
                vars(error)["partial_report"] = kept[0]
            raise
