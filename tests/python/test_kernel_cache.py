"""The compiler's disk cache, and life without a C compiler. Each run is a process of its own."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import captured, counting, run_python

SOURCE = """
    import json, os, torch, torch_cairn
    x = torch.linspace(-3, 3, 500, device="npu")
    for name in os.environ.get("FUNCTIONS", "tanh").split():
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            y = getattr(x * 3, name)().sum()
        graph.replay()
        assert y.item() == getattr(x * 3, name)().sum().item()
    print(json.dumps(torch.npu.runtime_stats()))
"""


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "a b; $(touch é)"


@pytest.fixture
def run(cache):
    def replay(**settings):
        result = run_python(SOURCE, **({"CAIRN_CACHE_DIR": str(cache)} | settings))
        assert result.returncode == 0, result.stderr
        stats = json.loads(result.stdout)
        said = [line for line in result.stderr.splitlines() if line.startswith("cairn: ")]
        return stats["compilations"], stats["compiled_launches"], said

    return replay


def files(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())


def test_processes_fill_the_cache_at_once_and_a_later_one_compiles_nothing(run, cache):
    with ThreadPoolExecutor() as pool:
        assert all(result[1:] == (1, []) for result in pool.map(lambda _: run(), range(3)))
    assert len(files(cache)) == 1
    assert run() == (0, 1, [])
    assert os.listdir(cache.parent) == [cache.name]


def test_damaged_entries_are_rebuilt_and_that_is_said_once(run, cache):
    functions = "tanh exp abs"
    run(FUNCTIONS=functions)
    cut, flipped, emptied = files(cache)
    cut.write_bytes(cut.read_bytes()[:3000])
    changed = bytearray(flipped.read_bytes())
    changed[4200] ^= 1
    flipped.write_bytes(changed)
    emptied.write_bytes(b"")
    compilations, launches, (said,) = run(FUNCTIONS=functions)
    assert (compilations, launches) == (3, 3)
    assert "is damaged" in said
    assert run(FUNCTIONS=functions) == (0, 3, [])


def test_the_cache_keeps_the_latest_entries_that_fit(run, cache):
    assert run(FUNCTIONS="tanh exp abs neg", CAIRN_CACHE_SIZE=" 80 KiB")[0] == 4
    assert 0 < sum(path.stat().st_size for path in files(cache)) <= 80 * 1024
    assert run(FUNCTIONS="neg tanh")[0] == 1


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("absent-cc", "no C compiler named"), ("false", "failed"), ("true", "cannot load")],
)
def test_without_a_working_compiler_the_interpreter_runs_and_that_is_said_once(
    run, cache, compiler, reason
):
    compilations, launches, (said,) = run(FUNCTIONS="tanh exp", CAIRN_CC=compiler)
    assert (compilations, launches, files(cache)) == (0, 0, [])
    assert reason in said


def test_a_folder_that_others_can_write_to_is_not_used(run, cache):
    shared = cache / f"kernels-{os.geteuid()}"
    shared.mkdir(parents=True)
    shared.chmod(0o777)
    compilations, launches, (said,) = run(FUNCTIONS="tanh exp")
    assert (compilations, launches, files(cache)) == (2, 2, [])
    assert "cannot keep kernels" in said


def test_another_batch_size_compiles_nothing():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, device="npu")
    counts = []
    for batch in (2, 3, 8):
        x = torch.randn(batch, 5, 32, device="npu")
        with torch.no_grad(), counting() as moved:
            graph, _ = captured(layer, x)
            graph.replay()
        assert moved["compiled_launches"] > 0
        counts.append(moved["compilations"])
    assert counts[1:] == [0, 0]


def test_a_bad_size_is_named():
    result = run_python(SOURCE, CAIRN_CACHE_SIZE="12 gigs")
    assert (
        'CAIRN_CACHE_SIZE should be a size such as 500M or 1.5GiB, not "12 gigs"' in result.stderr
    )
