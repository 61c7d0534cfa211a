import pytest

import torch_cairn  # noqa: F401

pytest.register_assert_rewrite("compare")

LEAST_SHARE = 0.98


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, help="run every Nth entry of the database")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAIRN_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


def pytest_collection_modifyitems(config, items):
    items[:] = items[:: config.getoption("every")]


def describe_calls(entries):
    """A host call runs PyTorch's own CPU kernel, so only native calls test Cairn's arithmetic."""
    calls, native, random, replayed = (
        sum(entry[name] for entry in entries) for name in ("calls", "native", "random", "replayed")
    )
    wholly = sum(entry["native"] == entry["calls"] for entry in entries)
    partly = sum(0 < entry["native"] < entry["calls"] for entry in entries)
    return (
        f"Of those that agree, {wholly} ({wholly / len(entries):.1%}) ran natively in every call, "
        f"and {partly} more in some.\n"
        f"Calls: {calls} compared, {native} of them ({native / calls:.1%}) with no host call; "
        f"{random} random; {replayed} replayed."
    )


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or hasattr(session.config, "workerinput"):
        return
    passed, listed, failed = (
        [
            report
            for report in reporter.stats.get(outcome, [])
            if "test_op_database" in report.nodeid
        ]
        for outcome in ("passed", "xfailed", "failed")
    )
    total = len(passed) + len(listed) + len(failed)
    if total == 0:
        return
    reporter.write_line(
        f"\n{len(passed)} of {total} entries agree ({len(passed) / total:.1%}), and {len(listed)} "
        "are refused as listed."
    )
    if passed:
        reporter.write_line(describe_calls([dict(report.user_properties) for report in passed]))
    is_whole = session.config.getoption("every") == 1 and not session.config.getoption("keyword")
    if is_whole and len(passed) < LEAST_SHARE * total:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
