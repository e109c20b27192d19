"""The package as users import it, without the tests' own type checker."""

import subprocess
import sys

SCRIPT = """
import sys
import headwalk as hw
print([name for name in ("transformers", "nnsight", "transformer_lens", "matplotlib") if name in sys.modules])
try:
    hw.Sinks(threshold="high")
except hw.HeadwalkError as error:
    print(isinstance(error, TypeError), "threshold" in str(error))
"""


def test_importing_loads_no_host_and_arguments_are_checked():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert result.stdout == "[]\nTrue True\n"
