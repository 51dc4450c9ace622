"""Settings for every test: strict promotion, several devices, seeded Hypothesis."""

import collections
import gc
import importlib
import os
import random

import flax
import hypothesis
import jax
import pytest

# The suite spends its time compiling small programs, so it does that hastily.
if not os.environ.get("CHAINRAX_OPTIMIZE"):
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):
        # XLA's older code generator takes half as long. An unknown flag would abort.
        os.environ["XLA_FLAGS"] = (
            "--xla_cpu_use_fusion_emitters=false "
            f"--xla_cpu_parallel_codegen_split_count=1 {os.getenv('XLA_FLAGS', '')}"
        )
jax.config.update("jax_enable_compilation_cache", False)  # Its keys take time.
jax.config.update("jax_num_cpu_devices", 4)
# On a GPU, each worker would reserve 75% of the card, and products would round to TF32.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")

NO_NNX = "Flax's NNX does not import on this JAX"


class _AbsentNnx:
    """Skips the tests that use it. NNX is often a release behind the newest JAX."""

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest looks at everything that a module holds.
            raise AttributeError(name)
        pytest.skip(NO_NNX, allow_module_level=True)


try:
    importlib.import_module("flax.nnx")
except (ImportError, AttributeError):
    flax.nnx = _AbsentNnx()


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """JAX's caches would make every later garbage collection slow."""
    jax.clear_caches()
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def standard_promotion():
    """JAX's defaults, for tests of code that users write."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        default="1/1",
        metavar="K/N",
        help="run only the Kth of N equal parts of the cases, and at least one",
    )
    parser.addoption("--of-each", choices=["test", "file"], default="test")


def pytest_collection_modifyitems(config, items):
    """Lets CI repeat the tests in other settings, at a part of the cost."""
    part, parts = map(int, config.getoption("share").split("/"))
    groups = collections.defaultdict(list)
    for item in items:
        test = config.getoption("of_each") == "test" and item.nodeid.partition("[")[0]
        groups[item.path, test, "slow" in item.keywords].append(item)
    kept = set()
    for tests in groups.values():
        # Shuffled, or a stride could always meet the same value of one parameter.
        random.Random(0).shuffle(tests)
        kept.update(tests[part - 1 :: parts] or tests[:1])
    config.hook.pytest_deselected(items=[x for x in items if x not in kept])
    items[:] = [x for x in items if x in kept]


def _refuse_skip(report):
    is_refused = report.skipped and NO_NNX not in str(report.longrepr)
    if is_refused and os.environ.get("CHAINRAX_FAIL_ON_SKIP"):
        report.outcome = "failed"
        report.longrepr = (
            f"skipped while CHAINRAX_FAIL_ON_SKIP is set: {report.longrepr}"
        )
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))
