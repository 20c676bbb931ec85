import pytest

from data.kit import Driver, smol_folder, write_llama_tokenizer


@pytest.fixture(scope="session")
def driver():
    with Driver() as driver:
        yield driver


@pytest.fixture(scope="session")
def smol():
    return smol_folder()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A base model's tokenizer files."""
    return write_llama_tokenizer(tmp_path_factory.mktemp("llama"))
