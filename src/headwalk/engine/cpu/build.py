"""Compiles kernel.c for this processor, once, and keeps the result in the user's cache folder."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

SOURCE = Path(__file__).with_name("kernel.c")
FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-ffp-contract=fast", "-fPIC")


def compiler() -> str | None:
    return shutil.which("cc") if sys.platform == "linux" else None


def _compile(*arguments: str | Path) -> bytes:
    done = subprocess.run([str(compiler()), *FLAGS, *arguments], capture_output=True, timeout=120)
    if done.returncode:
        raise OSError(f"cc failed: {done.stderr.decode(errors='replace').strip()[-200:]}")
    return done.stdout


@cache
def library() -> ctypes.CDLL:
    # The compiler's macros name its version and this processor's features, so machines can share a home folder.
    identity = hashlib.sha256(
        SOURCE.read_bytes() + repr(FLAGS).encode() + _compile("-dM", "-E", "-x", "c", os.devnull)
    )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "headwalk"
    kept = folder / f"kernel-{identity.hexdigest()[:24]}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / kept.name
        _compile("-shared", SOURCE, "-o", built, "-lm")
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            Path(shutil.copy(built, folder / Path(scratch).name)).replace(kept)
            built = kept
        return ctypes.CDLL(str(built))
