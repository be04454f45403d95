import pytest
import torch
from support import SCRIPTS, train


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def finished_runs(tmp_path_factory):
    """A small real run of each script. Tests that change one copy it first."""
    root = tmp_path_factory.mktemp("finished")
    return {name: train(name, root / name, "--eval-episodes 4 --num-evals 2") for name in SCRIPTS}
