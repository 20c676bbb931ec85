import pytest

from wan import kit


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # For sanitized builds: the leak checker crashes on thread-local storage in loaded modules.
    monkeypatch.setenv("ASAN_OPTIONS", "intercept_tls_get_addr=0:exitcode=99")


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    """The folders of a tiny T2V pipeline and of an I2V one, by whether they take an image."""
    folder = tmp_path_factory.mktemp("wan")
    return {i2v: kit.write_pipeline(folder / f"i2v-{i2v}", i2v) for i2v in (False, True)}
