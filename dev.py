"""Sets up .venv on first use, then runs a task.

python dev.py demo | test [--all] | versions | lint | api | setup | gpu
"""

import hashlib
import os
import re
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TRANSFORMERS = re.search(r'"(transformers>=[^"]+)"', (ROOT / "pyproject.toml").read_text())[1]
# Each borrows from .venv whatever it does not install itself.
SIDE_ENVIRONMENTS = {
    "lens3": ("--no-deps", "--ignore-installed", "transformer-lens==3.9.0", "better-abc==0.0.3"),
    "oldest": (TRANSFORMERS.replace(">=", "=="),),
    "newest": ("--upgrade", TRANSFORMERS),
}
# The tests that need no host but transformers, and touch the most of it.
QUICK = (
    "tests/hosts/transformers/test_transformers.py",
    "tests/hosts/transformers/test_generation.py",
    "tests/tap/test_packing.py",
    "tests/hosts/transformers/test_as_really_run.py",
    "tests/data/test_conversations.py",
    "tests/hosts/transformers/test_families.py",
    "-k",
    "not bridge and not nnsight",
)
# Most of these packages' modules are never imported, and compiling them all takes minutes.
INSTALL = ("install", "--quiet", "--no-compile")
REQUIREMENTS = ROOT / "requirements-dev.txt"


def run(*arguments: str | Path, python: Path = PYTHON, **variables: str) -> None:
    code = subprocess.run([python, "-m", *arguments], cwd=ROOT, env={**os.environ, **variables}).returncode
    if code:
        sys.exit(code)


def install(stamp_name: str, pins_as: str) -> None:
    """headwalk and its dependencies. requirements-dev.txt is a "--requirement", or only a "--constraint" on them."""
    stamp = ENVIRONMENT / stamp_name
    wanted = hashlib.sha256(REQUIREMENTS.read_bytes() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print("Installing into .venv. This is needed only once.", flush=True)
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    # torch goes first, so that no other package pulls in a different build of it.
    torch = next(line for line in REQUIREMENTS.read_text().splitlines() if line.startswith("torch=="))
    run("pip", *INSTALL, torch)
    run("pip", *INSTALL, pins_as, REQUIREMENTS, "--editable", ".")
    stamp.write_text(wanted)


def setup() -> None:
    install("installed", "--requirement")


def site_packages(python: Path) -> Path:
    script = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([python, "-c", script], text=True).strip())


def side_environment(name: str) -> Path:
    """Its Python. It is made afresh, so that "newest" stays true."""
    python = ENVIRONMENT / name / PYTHON.relative_to(ENVIRONMENT)
    venv.create(ENVIRONMENT / name, symlinks=os.name != "nt", clear=True)
    borrow = f"import site; site.addsitedir({str(site_packages(PYTHON))!r})\n"
    (site_packages(python) / "first-environment.pth").write_text(borrow)
    run("pip", "--python", python, *INSTALL, "--no-warn-conflicts", *SIDE_ENVIRONMENTS[name])
    return python


def demo(*options: str) -> None:
    """Without the other hosts or the test tools, which are most of the download."""
    install("installed-for-demo", "--constraint")
    run("headwalk", "profile", "openai-community/gpt2", *options)


def pytest(*options: str) -> None:
    run("pytest", "--quiet", "--numprocesses=2", "--dist=worksteal", *options, OMP_NUM_THREADS="1")


def test(*options: str) -> None:
    """The core. With --all, the slow tests too, and unless tests are named, the two suites that must run apart."""
    pytest(*options)
    if "--all" in options and set(options) <= {"--all", "--no-skips"}:
        # One core would stand idle if these ran one after the other.
        with ThreadPoolExecutor() as pool:
            lens3 = pool.submit(test_lens3, *options)
            pytest("tests/devices", *options)
            lens3.result()


def test_lens3(*options: str) -> None:
    python = side_environment("lens3")
    run("pytest", "--quiet", "tests/lens3", *options, python=python, OMP_NUM_THREADS="1")


def versions() -> None:
    """The quick tests, on the oldest and the newest transformers that pyproject.toml allows."""
    for name in ("oldest", "newest"):
        script = "import transformers; print('transformers', transformers.__version__)"
        subprocess.run([python := side_environment(name), "-c", script], check=True)
        # The newer hub client in .venv names a pytest plugin that an older one lacks.
        run("pytest", "--quiet", "-p", "no:huggingface_hub", *QUICK, python=python, OMP_NUM_THREADS="1")


def gpu(*options: str) -> None:
    """Installs nothing, so that it works offline: without .venv it uses the Python that runs it.

    Options go to the benchmark. It runs first, and the tests run whatever it does.
    """
    python = PYTHON if PYTHON.exists() else Path(sys.executable)
    probe = subprocess.run([python, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"])
    if probe.returncode:
        sys.exit(f"{python} has no torch that sees a CUDA device.")
    folders = [str(ROOT / "src"), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    benchmark = [python, "benchmarks/gpu.py", *options]
    # Compiling for every dtype and size takes minutes and needs no GPU, so one case is enough here.
    chosen = ["-m", "", "-k", "not compiles_within or bf16-128"]
    files = ["tests/engine/test_triton.py", "tests/hosts/test_gpu.py"]
    tests = [python, "-m", "pytest", "--quiet", *chosen, *files]
    codes = [subprocess.run(command, cwd=ROOT, env=environment).returncode for command in (benchmark, tests)]
    sys.exit(any(codes))


def api() -> None:
    run("docs.write_reference")


def lint() -> None:
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")
    subprocess.run([PYTHON.with_name("lint-imports"), "--no-cache"], cwd=ROOT, check=True)


if __name__ == "__main__":
    # Packages are installed uncompiled, so the first import must be able to keep what it compiles.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    tasks = {task.__name__: task for task in (demo, test, versions, lint, api, setup, gpu)}
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("headwalk needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    if sys.argv[1] not in ("demo", "gpu"):
        setup()
    tasks[sys.argv[1]](*sys.argv[2:])
