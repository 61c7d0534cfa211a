"""What a faulty Triton kernel does on npu, and that a kernel's text stays text."""

import inspect
import re
import runpy

import pytest
import torch

from support import assert_same_bits
from triton_support import after, places, put, tl, triton


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.fn)
    (offset,) = (n for n, line in enumerate(lines) if text in line)
    return first + offset


def error_of(launch, *arguments, **options):
    with pytest.raises(RuntimeError) as caught:  # noqa: PT012 - either may raise it
        launch(*arguments, **options)
        torch.npu.synchronize()
    return str(caught.value)


@triton.jit(do_not_specialize=["way", "start", "step"])
def stray_writes(bystander, victim, indices, way, start, step):
    i = tl.arange(0, 16)
    at = start + i * step
    tl.store(bystander + i, 1)
    if way == 0:
        tl.store(victim + at, 1)  # block
    elif way == 1:
        tl.store(victim + at, 1, i % 2 == 0)  # masked
    elif way == 2:
        tl.store(victim + start + tl.load(indices + i) * step, 1)  # scattered
    elif way == 3:
        tl.store(victim + start + places((4, 4)).T * step, 1)  # transposed
    elif way == 4:
        tl.atomic_add(victim + at, 1)  # atomic
    elif way == 5:
        tl.store(tl.where(i < 16 - way, victim + at, bystander + i), 1)  # chosen
    else:
        for k in range(16):
            tl.store(victim + start + k * step, 1)  # scalar


WAYS = ["block", "masked", "scattered", "transposed", "atomic", "chosen", "scalar"]


@pytest.mark.parametrize("way", WAYS)
def test_a_write_out_of_bounds_is_named_and_touches_nothing_outside(way):
    indices, bystander = torch.arange(16, device="npu"), torch.zeros(16, device="npu")
    for start, step in [(30, 1), (-1, 1), (5, -1), (0, 4), (2**31 - 20, 1), (0, 2**27), (2**60, 1)]:
        whole = torch.zeros(120, device="npu")
        launch = stray_writes[(1,)]
        error = error_of(launch, bystander, whole[40:80], indices, WAYS.index(way), start, step)
        # A pointer that may come from two arguments is put down to the nearer one.
        named = "victim|bystander" if way == "chosen" and max(start, step) > 99 else "victim"
        assert re.search(rf"stray_writes.*argument '({named})'", error), error
        assert f"test_triton_safety.py:{line_of(stray_writes, f'# {way}')}" in error
        assert whole[:40].tolist() == whole[80:].tolist() == [0] * 40
        with pytest.raises(RuntimeError, match="stray_writes"):
            whole[40:80].cpu()
        bystander.zero_()


@triton.jit(do_not_specialize=["n"])
def fill(out, n):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + i, 1, i < n)


def test_the_last_element_may_be_written_and_the_next_may_not(mode):
    whole = torch.zeros(100_001, device="npu")
    fill[(400,)](whole[:-1], 100_000)
    assert whole.sum().item() == 100_000
    assert "fill" in error_of(fill[(400,)], whole[:-1], 100_001)
    assert "fill" in error_of(fill[(1,)], whole[:0], 1)
    assert whole[-1].item() == 0


@triton.jit
def stray_reads(out, source, indices):
    i = tl.arange(0, 16)
    out = put(out, tl.load(source + i - 3))
    out = put(out, tl.load(source + 12 - i, i != 0, other=5))
    out = put(out, tl.load(source + tl.load(indices + i)))
    out = put(out, tl.load(source + places((4, 4)).T))
    tl.store(out, tl.load(source + 10))


def test_a_read_out_of_bounds_gives_zero_and_one_warning(capfd):
    whole, i = torch.arange(1.0, 31), torch.arange(16)
    indices = torch.tensor([-1, 0, 9, 10, 2**40, -(2**60), 2**30, 2**32 + 1] * 2)
    offsets = torch.cat([i - 3, 12 - i, indices, i.view(4, 4).T.flatten(), torch.tensor([10])])
    expected = (offsets + 11.0).where((offsets >= 0) & (offsets < 10), 0)
    expected[16] = 5
    for _ in range(3):
        out = after(stray_reads, (1,), torch.ones(65), whole[10:20], indices)[0]
        assert_same_bits(out, expected)
    (warning,) = capfd.readouterr().err.splitlines()
    assert re.search(r"stray_reads.*\bsource\b", warning), warning
    assert f"test_triton_safety.py:{line_of(stray_reads, 'i - 3')}" in warning


@triton.jit
def write_to_address(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1)


def test_an_address_that_is_no_tensors_cannot_be_written():
    on_host = torch.zeros(1)
    for address in (0, on_host.data_ptr()):
        table = torch.tensor([address], device="npu")
        assert "write_to_address" in error_of(write_to_address[(1,)], table)
    assert on_host.item() == 0


@triton.jit
def wait_for_the_next(flags):
    while tl.atomic_add(flags + tl.program_id(0) + 1, 0) == 0:
        pass
    tl.atomic_xchg(flags + tl.program_id(0), 1)


@triton.jit
def wait_for_the_next_two(flags):
    seen = tl.zeros([2], tl.float32)
    while tl.min(seen) == 0:
        seen = tl.atomic_add(flags + tl.program_id(0) + 1 + tl.arange(0, 2), 0).to(tl.float32)
    tl.atomic_xchg(flags + tl.program_id(0), 1)


@pytest.mark.parametrize("kernel", [wait_for_the_next, wait_for_the_next_two], ids=["one", "two"])
def test_waiting_for_a_later_program_raises_and_does_not_hang(kernel):
    error = error_of(kernel[(2,)], torch.tensor([0, 0, 1, 1], device="npu"))
    assert f"test_triton_safety.py:{line_of(kernel, 'while')} would never end" in error
    assert after(kernel, (2,), torch.tensor([0, 1, 1, 1]))[0].tolist() == [1, 1, 1, 1]


@triton.jit(debug=True)
def check_positive(x, out):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    value = tl.load(x + i)
    tl.device_assert(value > 0, "x must be positive", mask=i != 2)
    tl.store(out + i, value)


def test_device_assert_raises_with_its_message_and_line():
    x = torch.ones(32)
    x[2] = 0
    assert_same_bits(after(check_positive, (4,), x, torch.zeros(32))[1], x)
    x[21] = 0
    error = error_of(check_positive[(4,)], x.npu(), torch.zeros(32, device="npu"))
    assert re.search(r"check_positive.*x must be positive", error), error
    assert f"test_triton_safety.py:{line_of(check_positive, 'device_assert')}" in error


@triton.jit
def show(x):
    tl.device_print("halves", tl.load(x + tl.program_id(0) * 2 + tl.arange(0, 2)))
    tl.device_print("largest", tl.full((), 2**32 - 1, tl.uint32))


def test_device_print_has_a_line_for_each_element(capfd):
    after(show, (2,), torch.tensor([0.5, -1.5, 2.5, 3.5], dtype=torch.float16))
    printed = capfd.readouterr().out
    assert list(map(float, re.findall(r"halves: (\S+)", printed))) == [0.5, -1.5, 2.5, 3.5]
    assert re.findall(r"largest: (\S+)", printed) == [str(2**32 - 1)] * 2


@triton.jit
def in_assembly(x):
    moved = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.int32, True, 1)
    tl.store(x, moved + 1)


def test_an_unsupported_construct_is_named_with_its_line():
    x = torch.ones(1, dtype=torch.int32, device="npu")
    line = line_of(in_assembly, "inline_asm_elementwise")
    with pytest.raises(RuntimeError, match=r"inline assembly.*not supported") as caught:
        in_assembly[(1,)](x)
    assert f"test_triton_safety.py:{line}" in str(caught.value)
    assert x.item() == 1


@triton.jit
def clear(x):
    tl.store(x, 0)


def test_a_missing_c_compiler_is_named_and_may_be_supplied(monkeypatch):
    x = torch.ones(1, device="npu")
    for compiler in ("none", "/no/such/cc"):
        with monkeypatch.context() as patch:
            patch.setenv("CAIRN_CC", compiler)
            assert "need a C compiler, which CAIRN_CC names" in error_of(clear[(1,)], x)
    assert x.item() == 1
    clear[(1,)](x)
    assert x.item() == 0


TEXT = 'text"); planted(); /* */ %s%n \\" ??/ é loc(#loc1) } $(false) `false` \\\n#error planted \\'
NAMES = """
@triton.jit(debug=True)
def main(double, NULL, größe, int):
    volatile = tl.load(NULL + tl.arange(0, 2))
    tl.device_print(ASCII, tl.sum(volatile))
    tl.device_assert(volatile > 0, TEXT)
    tl.store(double + größe + tl.arange(0, 2), volatile + int)
"""


def test_names_and_strings_never_become_code(tmp_path, capfd):
    folder = tmp_path / 'a"); planted(); *' / " %s%n $(false) `false`\\\n#error planted é"
    folder.mkdir(parents=True)
    path, printable = folder / "it's \"*.py", TEXT.replace("é", "").replace("\n", "")
    path.write_text(NAMES)
    texts = {"TEXT": tl.constexpr(TEXT), "ASCII": tl.constexpr(printable)}
    launch = runpy.run_path(str(path), {"triton": triton, "tl": tl, **texts})["main"][(1,)]
    x, out = torch.tensor([3, 4], device="npu"), torch.zeros(4, dtype=torch.int64, device="npu")
    source = launch(out, x, 2, 10).asm["c"]
    assert out.tolist() == [0, 0, 13, 14]
    assert f"{printable}: 7" in capfd.readouterr().out
    assert not re.search(r"planted|größe", source)
    assert TEXT in error_of(launch, out, -x, 2, 10)
    error = error_of(launch, out.zero_(), x, 3, 10)
    assert re.search(r"main.*\bdouble\b", error, re.DOTALL), error
    assert f"{path.name}:7" in error
