import subprocess
import sys

import pytest

IMPORT_WITHOUT = """
import sys
sys.modules[{package!r}] = None
try:
    import skillrack.hosts.{adapter}
except ImportError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("adapter", "package", "extra"),
    [
        ("langchain", "langchain", "langchain"),
        ("openai_agents", "agents", "openai-agents"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
    ],
)
def test_an_adapter_without_its_framework_gives_the_install_command(adapter, package, extra):
    program = IMPORT_WITHOUT.format(adapter=adapter, package=package)
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert f'pip install ".[{extra}]"' in printed
