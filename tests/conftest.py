import os

import pytest
import torch
from huggingface_hub import constants as hub
from hypothesis import settings

from benchmarks.world.judge import Judge
from ccs_diffusion import CCSPipeline
from tests import tiny

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers, and the programs that they start, share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# httpcore2 2.19 overflows on a timeout of more than 24 days, which is how some machines say "no limit".
hub.HF_HUB_ETAG_TIMEOUT = min(hub.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(hub.HF_HUB_ETAG_TIMEOUT)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The longest files start first, or one worker would still be at them when the others have finished."""
    items.sort(key=lambda item: item.path.stem not in ("test_notebooks", "test_cli", "test_demo", "test_setups"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CCS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def demo():
    pipe = CCSPipeline.from_pretrained("demo")
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture(scope="session")
def judge():
    return Judge.load()


@pytest.fixture(scope="session")
def dog(demo):
    return demo.fit_concept("dog", progress=False)


@pytest.fixture(scope="session")
def gogh(demo):
    return demo.fit_concept("Van Gogh", kind="style", progress=False)


@pytest.fixture(scope="session")
def pop(demo):
    """Its other wordings share no word with it."""
    return demo.fit_concept("pop art", kind="style", progress=False)


@pytest.fixture(scope="session", params=list(tiny.FAMILIES))
def fitted(request):
    """A tiny random pipeline of each family, and a concept fitted on it."""
    pipe = tiny.build(request.param)
    return pipe, tiny.fit(pipe)


@pytest.fixture(scope="session")
def sd():
    pipe = tiny.build("sd")
    return pipe, tiny.fit(pipe)
