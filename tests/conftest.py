import gc
import importlib.util
import os
import sys
from importlib import metadata
from pathlib import Path


def keep_to_own_cores():
    """JAX and torch start a thread for each core, and those of two workers would spin against each other."""
    worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    workers = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) >= workers:
        os.sched_setaffinity(0, cores[worker % workers :: workers])


if "PYTEST_XDIST_WORKER" in os.environ and sys.platform == "linux":
    keep_to_own_cores()

# Before JAX is imported: 8 simulated devices, no search for a TPU, and programs compiled once for all processes.
CACHE = Path(__file__).parent.parent / ".pytest_cache"
ISA = os.environ.get("HINTRL_TEST_ISA", "")  # such as AVX2, to round as an older CPU does
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    # Tests spend most of their time compiling, and these cut that to a third. See also the fixture `optimised`.
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",
    XLA_FLAGS="--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
    + f" --xla_cpu_max_isa={ISA}" * bool(ISA)
    + " --xla_cpu_use_fusion_emitters=false" * metadata.version("jaxlib").startswith("0.10."),  # later ones refuse it
    JAX_COMPILATION_CACHE_DIR=str(CACHE / "jax"),
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_ACCELERATOR_TYPE="v5litepod-16",
    HINTRL_CACHE=str(CACHE / f"hintrl{ISA}"),
    HF_HUB_DISABLE_PROGRESS_BARS="1",
)

import logging  # noqa: E402
from contextlib import contextmanager  # noqa: E402

import filelock  # noqa: E402
import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that train, or are marked as slow")
    parser.addoption("--long", action="store_true", help="only the long runs, every recipe, and further slow cases")


def is_slow(item):
    return {"tool_model", "quest_model"} & set(item.fixturenames) or item.get_closest_marker("slow")


def pytest_collection_modifyitems(config, items):
    """Files that need the demo's model come first, so that one worker warms it up while the other runs the rest."""
    is_long = config.getoption("long")
    config.hook.pytest_deselected(items=[item for item in items if bool(item.get_closest_marker("long")) != is_long])
    items[:] = [item for item in items if bool(item.get_closest_marker("long")) == is_long]
    trains = [item for item in items if "demo_model" in item.fixturenames]
    if config.getoption("quick"):
        items[:] = [item for item in items if item not in trains and not is_slow(item)]
    else:
        files_that_train = {item.path for item in trains}
        items.sort(key=lambda item: item.path not in files_that_train)


def pytest_runtest_teardown():
    """JAX's caches grow to millions of objects, which every later collection of garbage would walk."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("tpu_compiler") and not importlib.util.find_spec("libtpu"):
        pytest.skip("the TPU compiler (libtpu) is not installed, so TPU programs were lowered but not compiled")


@contextmanager
def optimising():
    """Programs round differently with and without optimisation, so none is kept from one side to the other."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")
        jax.config.update("jax_disable_most_optimizations", False)
        jax.clear_caches()
        try:
            yield
        finally:
            jax.config.update("jax_disable_most_optimizations", True)
            jax.clear_caches()


@pytest.fixture
def optimised():
    """For a test that runs its programs for longer than it compiles them."""
    with optimising():
        yield


@pytest.fixture(scope="session")
def demo_model():
    from hintrl.demo.warmup import model_folder

    CACHE.mkdir(exist_ok=True)
    with filelock.FileLock(CACHE / "warm-up.lock"), optimising():
        return model_folder()


@pytest.fixture(scope="session")
def tool_model():
    from hintrl.demo.lookup_warmup import model_folder

    CACHE.mkdir(exist_ok=True)
    with filelock.FileLock(CACHE / "tool-warm-up.lock"):
        return model_folder()


@pytest.fixture(scope="session")
def quest_model():
    from hintrl.demo.quest import model_folder

    CACHE.mkdir(exist_ok=True)
    with filelock.FileLock(CACHE / "quest-warm-up.lock"):
        return model_folder()


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the public data sets are not in {folder}")
    return folder


@pytest.fixture(scope="session")
def smollm():
    from hintrl.model.hub import find_folder

    return find_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def said(caplog):
    """What hintrl tells the user."""
    logger = logging.getLogger("hintrl")
    logger.addHandler(caplog.handler)
    logger.setLevel(logging.INFO)
    yield caplog
    logger.removeHandler(caplog.handler)
