"""Tests against the real vllm-ascend, with only the NPU mocked.

    python -m tests.ascend a3 tests/ascend/test_mocked_npu.py -x

Ask for the `ascend_platform` fixture, and import vllm_ascend inside the test. An operator of the device runs
once `npu.libraries.DEFINITIONS` has it. The mock is in tests/support/ascend, where `environment.variables`
gives a server or a script the same mock.
"""

import json

import pytest

from tests.support.ascend import environment, startup


def pytest_ignore_collect(collection_path):
    """Plain pytest collects one file for each chip, which runs the others in a process with that mock."""
    if collection_path.name.startswith("test_"):
        starts_a_mock = collection_path.stem.removeprefix("test_on_") in environment.CHIPS
        return starts_a_mock == bool(environment.mocked_chip()) or None


def pytest_configure(config):
    config.addinivalue_line("markers", "chips(*names): the mocked chips to run on; by default, all")
    config.addinivalue_line("markers", "long_on(*names): the mocked chips on which the test counts as long")


def pytest_itemcollected(item):
    if (marker := item.get_closest_marker("long_on")) and environment.mocked_chip() in marker.args:
        item.add_marker("long")


def pytest_collection_modifyitems(items):
    def is_for_this_chip(item):
        marker = item.get_closest_marker("chips")
        return marker is None or environment.mocked_chip() in marker.args

    items[:] = filter(is_for_this_chip, items)
    if environment.mocked_chip():
        # A fork must not inherit other tests' plugins, threads and process groups.
        items.sort(key=lambda x: (not hasattr(x.function, "is_forked"), "ascend_platform" in x.fixturenames))


@pytest.fixture(scope="session")
def chip():
    return environment.mocked_chip() or pytest.skip("run this with `python -m tests.ascend a3|a5`")


@pytest.fixture(scope="session")
def ascend_platform(chip):
    """vllm-ascend as a worker finds it: plugins loaded, vLLM patched and the custom layers registered."""
    return startup.load_platform()


@pytest.fixture(scope="session")
def worker_imports(ascend_platform):
    """For `engine.forked` tests: what each fork would otherwise import, or start a process for."""
    startup.import_worker()


@pytest.fixture(scope="session")
def kimi_linear(tiny_k3, tmp_path_factory):
    """The configuration of K3's older relative, which has its architecture's name."""
    folder = tmp_path_factory.mktemp("kimi-linear")
    config = json.loads((tiny_k3 / "config.json").read_text()) | {"attn_res_block_size": None}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def no_plugins(chip):
    """Its tests are sorted first. The imports spare each fork its own."""
    import vllm.plugins
    import vllm_ascend

    vllm_ascend._ensure_global_patch()
    import vllm_ascend.model_loader.netloader.netloader
    import vllm_ascend.models.kimi_k3.kimi_k3

    assert not vllm.plugins.plugins_loaded
