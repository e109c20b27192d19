"""Sets up .venv on first use, then runs a task in it: python dev.py demo | test | lint | api | setup | gpu"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
LENS3_PYTHON = ENVIRONMENT / "lens3" / PYTHON.relative_to(ENVIRONMENT)
LENS3 = ("transformer-lens==3.9.0", "better-abc==0.0.3")
REQUIREMENTS = ROOT / "requirements-dev.txt"


def run(*arguments: str | Path, python: Path = PYTHON, **variables: str) -> None:
    code = subprocess.run([python, "-m", *arguments], cwd=ROOT, env={**os.environ, **variables}).returncode
    if code:
        sys.exit(code)


def setup() -> None:
    stamp = ENVIRONMENT / "installed"
    wanted = hashlib.sha256(REQUIREMENTS.read_bytes() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print("Setting up .venv; the first time takes a few minutes.", flush=True)
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    # torch goes first, so that no other package pulls in a different build of it.
    torch = next(line for line in REQUIREMENTS.read_text().splitlines() if line.startswith("torch=="))
    run("pip", "install", "--quiet", torch)
    run("pip", "install", "--quiet", "--requirement", REQUIREMENTS, "--editable", ".")
    setup_lens3()
    stamp.write_text(wanted)


def site_packages(python: Path) -> Path:
    script = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([python, "-c", script], text=True).strip())


def setup_lens3() -> None:
    """A second environment with TransformerLens 3, which borrows every other package from the first."""
    venv.create(ENVIRONMENT / "lens3", symlinks=os.name != "nt")
    run("pip", "--python", LENS3_PYTHON, "install", "--quiet", "--no-deps", "--ignore-installed", *LENS3)
    borrow = f"import site; site.addsitedir({str(site_packages(PYTHON))!r})\n"
    (site_packages(LENS3_PYTHON) / "first-environment.pth").write_text(borrow)


def demo(*options: str) -> None:
    run("headwalk", "profile", "openai-community/gpt2", *options)


def test(*options: str) -> None:
    run("pytest", "--quiet", "--numprocesses=2", "--dist=worksteal", *options, OMP_NUM_THREADS="1")
    if not options:
        run("pytest", "--quiet", "tests/lens3", python=LENS3_PYTHON)


def gpu() -> None:
    """Installs nothing, so that it works offline: without .venv it uses the Python that runs it."""
    python, path = PYTHON if PYTHON.exists() else Path(sys.executable), str(ROOT / "src")
    probe = subprocess.run([python, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"])
    if probe.returncode:
        sys.exit(f"{python} has no torch that sees a CUDA device.")
    run(
        "pytest",
        "--quiet",
        "tests/engine/test_triton.py",
        "tests/hosts/test_gpu.py",
        python=python,
        PYTHONPATH=path,
    )
    run("gpu", python=python, PYTHONPATH=os.pathsep.join([path, str(ROOT / "benchmarks")]))


def api() -> None:
    run("docs.write_api")


def lint() -> None:
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (demo, test, lint, api, setup, gpu)}
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("headwalk needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    if sys.argv[1] != "gpu":
        setup()
    tasks[sys.argv[1]](*sys.argv[2:])
