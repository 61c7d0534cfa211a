"""Random programs of views, copies and in-place writes, compiled and compared with eager mode.

`python alias_programs.py FIRST LAST` tries a range of seeds, and prints each program that fails.
"""

import random
import sys
import traceback

import torch
from torch.nn import functional

from support import on_cpu, to_npu

# {a} and {b} are tensors, and {i} is 0 or 1. Every value stays a small whole number.
VIEWS = [
    "{a}.t()",
    "{a}[{i}]",
    "{a}[1:]",
    "{a}[:, {i}]",
    "{a}[..., ::2]",
    "{a}[:]",
    "{a}.view(-1)",
    "{a}.view(2, -1)",
    "{a}.unsqueeze(0)",
    "{a}.diagonal()",
    "{a}.detach()",
    "{a}[:1].expand_as({a})",
    "{a}.split(2)[{i}]",
    "{a}.unbind(-1)[{i}]",
    "{a}.view(torch.int32).view(torch.float32)",
    "{a}.as_strided((2, 2), (1, 2), {i})",
    "{a}.as_strided((2, 2), (2, 1))",
    # Each of these is a view or a copy, as the strides decide.
    "{a}.contiguous()",
    "{a}.reshape(-1)",
]
COPIES = [
    *["{a}.clone()"] * 5,
    "{a}.clone(memory_format=torch.contiguous_format)",
    "{a} * 1",
    "{a} + 0",
    "{a} / 1",
    "{a} ** 1",
    "{a} + torch.zeros_like({a})",
    "{a}.double().float()",
    "{a}.to(torch.float32, copy=True)",
    "{a}.repeat([1] * {a}.dim())",
    "{a}.roll(0, 0)",
    "{a}.flip([])",
    "functional.pad({a}, (0, 0))",
    "torch.cat([{a}])",
    "torch.cat({a}.split([1, {a}.shape[0] - 1]))",
    "torch.cat([{a}, {b}]).split([{a}.shape[0], {b}.shape[0]])[{i}]",
    "torch.empty_like({a}).copy_({a})",
    "torch.slice_scatter({b}.contiguous().clone(), {a})",
    "{a}.index_put((index,), {b}[:2])",
]
ARITHMETIC = ["{a} + 1", "-{a}", "{a} + {b}", "{a} * {b}", "{a}.abs()", "torch.ones_like({a})"]
WRITES = [
    "{a}.add_(1)",
    "{a}.zero_()",
    "{a}.neg_()",
    "{a}.copy_({b})",
    "{a}.add_({b})",
    "{a}.mul_({b})",
    "{a}[{i}] = 7",
    "{a}[1:] = {b}[:-1]",
    "{a}[index] = {b}[:2]",
    "{a}[index] = 5",
    "{a}.index_copy_(0, index, {b}[:2])",
    "{a}.index_add_(0, index, {b}[:2])",
    "{a}.masked_fill_({b} > 0, 3)",
    "{a}.fill_diagonal_(2)",
    "torch._foreach_add_([{a}], [{b}])",
    "torch.neg({b}.expand_as({a}), out={a})",
]
INPUTS = ("x", "y", "w")
LAYOUTS = [
    *[lambda data, size: data[: size * size].clone().view(size, size)] * 3,
    lambda data, size: data[: size * size].clone().view(size, size).t(),
    lambda data, size: data[2 : 2 + size * size].view(size, size),
    lambda data, size: data.view(size, -1)[:, :size],
]


def _storage(tensor):
    return tensor.untyped_storage()._cdata


def _overlaps_itself(tensor):
    places = torch.arange(4096).as_strided(tensor.shape, tensor.stride())
    return places.unique().numel() < tensor.numel()


def sharing(tensors):
    """For each tensor, the number of the first that has its storage."""
    storages = list(map(_storage, tensors))
    return [storages.index(storage) for storage in storages]


class Program:
    """`w` needs a gradient if the program trains. A dynamic one is called at two sizes."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.trains, self.is_dynamic = self.random.random() < 0.4, self.random.random() < 0.2
        self.sizes = (4, 6) if self.is_dynamic else (4,)
        self.layouts = [self.random.choice(LAYOUTS) for _ in INPUTS]
        self.names, self.lines = list(INPUTS), []
        length = self.random.randint(4, 12)
        while len(self.lines) < length:
            self._try_a_line()
        self.results = self.random.sample(self.names, min(len(self.names), 4))

    def __str__(self):
        return f"# seed {self.seed}\n{self._source(self.lines, self.results)}"

    def _source(self, lines, results):
        body = [*lines, f"return [{', '.join(results)}]"]
        return "\n    ".join([f"def program({', '.join(INPUTS)}, index):", *body])

    def _function(self, lines, results):
        scope = {"torch": torch, "functional": functional}
        exec(self._source(lines, results), scope)
        return scope["program"]

    def _inputs(self, size, place=lambda tensor: tensor):
        generator = torch.Generator().manual_seed(self.seed)
        data = torch.randint(-3, 4, (len(INPUTS), 2 * size * size), generator=generator).float()
        pairs = zip(self.layouts, data, strict=True)
        inputs = [place(layout(row.clone(), size)).detach() for layout, row in pairs]
        inputs[-1].requires_grad_(self.trains)
        return [*inputs, place(torch.tensor([1, 0]))]

    def _try_a_line(self):
        """Keeps the line if eager mode takes it, and its effect is defined."""
        kind = self.random.choice([VIEWS, COPIES, COPIES, ARITHMETIC, WRITES, WRITES])
        a, b = (self.random.choice(self.names + self.names[-2:]) for _ in range(2))
        template, name = self.random.choice(kind), f"t{len(self.lines)}"
        if kind is WRITES:
            target, source = self._function(self.lines, [a, b])(*self._inputs(self.sizes[0]))
            if _overlaps_itself(target) or ("out=" in template and not target.is_contiguous()):
                return  # Dynamo refuses the second
            if _storage(target) == _storage(source):
                b += ".clone()"
        line = template.format(a=a, b=b, i=self.random.randrange(2))
        names = self.names if kind is WRITES else [*self.names, name]
        lines = [*self.lines, line if kind is WRITES else f"{name} = {line}"]
        try:
            for size in self.sizes:
                values = self._function(lines, names)(*self._inputs(size))
                if not all(value.numel() and value.abs().max() < 1000 for value in values):
                    return
                self._gradient(values, values[len(INPUTS) - 1])
        except (RuntimeError, IndexError, ValueError):
            return
        self.names, self.lines = names, lines

    @staticmethod
    def _gradient(results, weight):
        wanted = [result for result in results if result.requires_grad]
        if not wanted:
            return None
        pulls = [torch.ones_like(result).cumsum(-1) for result in wanted]
        return torch.autograd.grad(wanted, weight, pulls, materialize_grads=True)

    def _observe(self, function, inputs, changed):
        """The caller then writes to the tensors numbered in `changed`, and takes the gradient."""
        results = function(*inputs)
        tensors = [*inputs[:-1], *results]
        seen = {"values": [t.detach().cpu().clone() for t in tensors], "sharing": sharing(tensors)}
        for number in changed:
            tensors[number].detach().add_(1 + number)
        seen["values after the caller's writes"] = on_cpu(tensors)
        seen["gradient"] = on_cpu(self._gradient(results, inputs[-2]))
        return seen

    def _may_change(self, function, size):
        """The tensors that eager mode lets the caller write before the backward pass."""
        for number in range(len(INPUTS) + len(self.results)):
            inputs = self._inputs(size)
            if not _overlaps_itself([*inputs[:-1], *function(*inputs)][number]):
                try:
                    self._observe(function, self._inputs(size), [number])
                except RuntimeError:
                    continue
                yield number

    def check(self, backend="inductor"):
        function = self._function(self.lines, self.results)
        compiled = torch.compile(function, fullgraph=True, dynamic=self.is_dynamic, backend=backend)
        for size in self.sizes:
            changed = list(self._may_change(function, size))
            expected = self._observe(function, self._inputs(size, to_npu), changed)
            actual = self._observe(compiled, self._inputs(size, to_npu), changed)
            torch.testing.assert_close(
                actual, expected, rtol=0, atol=0, msg=lambda text: f"{text}\n{self}"
            )


if __name__ == "__main__":
    import torch_cairn  # noqa: F401

    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        torch.compiler.reset()
        program = Program(seed)
        try:
            program.check()
        except Exception:
            failures += 1
            print(program, traceback.format_exc(limit=-2), sep="\n", flush=True)
    sys.exit(failures > 0)
