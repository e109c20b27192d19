import gc
import json
import os
import signal
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import typechecker
from hypothesis import settings

pytest_plugins = ["tiers", "pytester"]

# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Triton compiles the kernels' own source, and the other two know their own functions by their code.
_KERNELS = [
    f"headwalk.engine.triton.kernels.{name}"
    for name in ("common", "rows", "columns", "walk", "edges", "grams")
]
_UNWRAPPED = (*_KERNELS, "headwalk.signals", "headwalk.tap.attaching")
_PACKAGE = Path(find_spec("headwalk").origin).parent
_MODULES = [
    ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts) for path in _PACKAGE.rglob("[!_]*.py")
]
typechecker.install([name for name in _MODULES if name not in _UNWRAPPED])
# The package loads at its first use, which should not fall inside whichever test comes first.
import_module("headwalk._exports")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # The host libraries' millions of objects would make every later collection slow.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup():
    typechecker.calls.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call, item):
    if call.excinfo is not None and not item.config.getoption("fulltrace"):
        typechecker.hide_own_frames(call.excinfo.value)
    return (yield)


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("HEADWALK_DATA")
    if not folder:
        pytest.skip("set HEADWALK_DATA to the folder that holds wikitext-2-raw/")
    return Path(folder)


@pytest.fixture(scope="session")
def expected(data_folder):
    def read(name):
        path = data_folder.parent / "expected" / name
        if not path.exists():
            pytest.skip(f"there is no expected/{name} beside HEADWALK_DATA")
        return json.loads(path.read_text())

    return read


@pytest.fixture(scope="session")
def gpt2():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("openai-community/gpt2")
