from pathlib import Path

import pytest

from numerics.kit import write_model, write_samples


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """A working directory with a tiny model, 23 training samples and 7 held-out ones."""
    monkeypatch.chdir(tmp_path)
    # In a sanitized build, the leak check misreads a loaded module's thread-local memory.
    monkeypatch.setenv("ASAN_OPTIONS", "intercept_tls_get_addr=0:exitcode=99")
    write_model(Path("model"))
    write_samples(Path("data.jsonl"), 23)
    write_samples(Path("held.jsonl"), 7, seed=1)
