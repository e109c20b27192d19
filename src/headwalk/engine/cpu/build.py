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
_SEAL_BYTES = hashlib.sha256().digest_size


def compiler() -> str | None:
    return shutil.which("cc") if sys.platform == "linux" else None


def _compile(*arguments: str | Path) -> bytes:
    done = subprocess.run([str(compiler()), *FLAGS, *arguments], capture_output=True, timeout=120)
    if done.returncode:
        raise OSError(f"cc failed: {done.stderr.decode(errors='replace').strip()[-200:]}")
    return done.stdout


def _sealed(content: bytes) -> bytes:
    """With its digest at the end, where the loader does not look."""
    return content + hashlib.sha256(content).digest()


@cache
def library() -> ctypes.CDLL:
    # The compiler's macros name its version and this processor's features, so machines can share a home folder.
    identity = hashlib.sha256(
        SOURCE.read_bytes() + repr(FLAGS).encode() + _compile("-dM", "-E", "-x", "c", os.devnull)
    )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "headwalk"
    kept = folder / f"kernel-{identity.hexdigest()[:24]}.so"
    with suppress(OSError):
        # Loading a file that a crash or a full disk has cut short would end the process with SIGBUS.
        if (content := kept.read_bytes()) == _sealed(content[:-_SEAL_BYTES]):
            return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / kept.name
        _compile("-shared", SOURCE, "-o", built, "-lm")
        built.write_bytes(_sealed(built.read_bytes()))
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            Path(shutil.copy(built, folder / Path(scratch).name)).replace(kept)
            built = kept
        return ctypes.CDLL(str(built))
