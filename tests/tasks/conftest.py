import pytest

from tests.tasks.tiny_tasks import save_bert, save_llava, write_split


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Gives the settings that calibrate on one kind of data, and validate on other data of that kind."""
    folder = tmp_path_factory.mktemp("task-data")
    write_split(folder / "train", 0, 24)
    write_split(folder / "test", 1, 8)
    return lambda name: {"dataset": folder / "train" / name, "eval_dataset": folder / "test" / name, "device": "cpu"}


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    return save_llava(tmp_path_factory.mktemp("llava"))
