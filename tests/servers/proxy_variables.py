import os


def use_proxy(monkeypatch, **variables):
    """Replace the machine's own proxy settings."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
