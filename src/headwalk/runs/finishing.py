"""However a long run ends, what it had finished is kept."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from headwalk.errors import warn
from headwalk.signals import Guarded, shielded, stopping_like_ctrl_c

R = TypeVar("R")


def keeping_finished_work(work: Callable[[], None], result: Callable[[bool], R | None]) -> R:
    """Run `work`, and return `result(interrupted)`, which is None only if it was interrupted with nothing done.

    Ctrl-C or a scheduler's signal returns what had finished. Any error carries that as `partial_report`.
    """
    is_done = False
    kept: list[R | None] = [None]

    @shielded
    def salvage() -> None:
        kept[0] = result(not is_done)

    with Guarded(stopping_like_ctrl_c):
        try:
            work()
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
            vars(error)["partial_report"] = kept[0]
            raise
