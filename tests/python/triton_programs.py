"""Seeded random Triton kernels, against the same source run on NumPy arrays.

`python tests/python/triton_programs.py FIRST COUNT` runs a range of seeds. All values are integers,
or floats that hold small ones, so the results must be equal. A read out of bounds gives 0.
"""

import math
import random
import runpy
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

import torch_cairn  # noqa: F401
from triton_support import put, tl, triton

PROGRAMS = 3
TABLE = 1500  # elements of each argument that is only read
SHIFT = 5  # of `alias` within `work`, where they overlap
MOST_TRIPS = 4
MOST_ELEMENTS = 16384
WORK = 8 * MOST_ELEMENTS  # elements that each program may read and write


class Variable(NamedTuple):
    name: str
    kind: str  # an index is small and mostly affine; a value is any int32; or a mask, or a pointer
    shape: tuple[int, ...]


class Writer:
    """Each expression has the rank of the shape that is asked for, or is a scalar."""

    def __init__(self, seed):
        self.draws = random.Random(seed)
        self.sizes = [
            self.pick(1, 2, 2, 4, 8),
            self.pick(4, 16, 32),
            self.pick(8, 32, 64, 128, 8192),
        ]
        self.variables, self.scalars, self.lines = [], ["n", "m", "program"], []
        self.depth, self.trips, self.room = 1, 1, 0

    def pick(self, *choices):
        return self.draws.choice(choices)

    def either(self, *makers):
        return self.pick(*makers)()

    def shape(self, rank=None):
        rank = self.pick(0, 1, 1, 1, 2, 2, 2, 2, 3) if rank is None else rank
        while True:
            shape = tuple(self.pick(*self.sizes) for _ in range(rank))
            if math.prod(shape) <= MOST_ELEMENTS:
                return shape

    @staticmethod
    def whole(text, shape):
        return f"tl.broadcast_to({text}, {shape})" if shape else text

    @staticmethod
    def along(text, axis, shape):
        return f"{text}[{', '.join(':' if own == axis else 'None' for own in range(len(shape)))}]"

    def coordinate(self, axis, shape):
        return self.along(f"tl.arange(0, {shape[axis]})", axis, shape)

    def known(self, kind, shape, otherwise):
        """An earlier variable, if one can be given this shape."""
        found = []
        for name, _, own in (v for v in self.variables if v.kind == kind):
            if own in (shape, ()):
                found += [name] * 2
            if len(own) == 2 and own[::-1] == shape:
                found.append(f"{name}.T")
            if len(own) == 1:
                found += [self.along(name, a, shape) for a, n in enumerate(shape) if (n,) == own]
            if own not in (shape, ()) and math.prod(own) == math.prod(shape):
                found.append(f"tl.reshape({name}, {shape})")
        return self.pick(*found) if found else otherwise()

    def factor(self):
        return self.pick(1, 2, 3, 7, 16, 33, -1, -4, "n", "m")

    def divisor(self):
        return self.pick(2, 3, 4, 5, 16, 24, 100, -3, "n", "n")

    def affine(self, shape):
        terms = [
            f"{self.coordinate(axis, shape)} * {self.pick(1, 1, self.factor())}"
            for axis in range(len(shape))
            if self.draws.random() < 0.8
        ]
        start = (
            f"{self.pick(*self.scalars)} * {self.pick(0, 1, 1, 8, -1)} + {self.pick(0, 0, 3, -9)}"
        )
        return f"({' + '.join([start, *terms])})"

    def index(self, shape, depth=2):
        if depth == 0 or self.draws.random() < 0.3:
            fresh = self.affine(shape)
            return self.pick(fresh, self.known("index", shape, lambda: fresh))
        a, b = self.index(shape, depth - 1), self.index(shape, depth - 1)
        return self.either(
            lambda: f"({a} {self.pick('+', '+', '-')} {b})",
            lambda: f"({a} * {self.factor()} + {self.affine(shape)})",
            lambda: f"div({a}, {self.divisor()})",
            lambda: f"rem({a}, {self.divisor()})",
            lambda: f"(rem({a}, {self.divisor()}) * {self.factor()} + div({b}, {self.divisor()}))",
            lambda: f"tl.{self.pick('minimum', 'maximum')}({a}, {b})",
            lambda: f"tl.where({self.mask(shape, depth - 1)}, {a}, {b})",
            lambda: f"as_int(rem(wide({a}) * {self.pick(3, 1 << 61)} + {b}, {self.divisor()}))",
            lambda: f"({a} {self.pick('& 15', '& -4', '>> 1', '<< 2', '^ 5', '| 1')})",
            lambda: self.pick(
                f"({a} * {b})", f"narrow({a} * 9)", f"div({a} * {1 << 26}, {1 << 25})"
            ),
        )

    def mask(self, shape, depth=2):
        def compared():
            relation = self.pick("<", "<", "<", "<=", ">", ">=", ">=", "==", "!=")
            right = self.pick("n", "m", 5, 20, self.index(shape, 0))
            return f"({self.index(shape, depth)} {relation} {right})"

        if depth == 0:
            return compared()
        return self.either(
            compared,
            compared,
            lambda: self.known("mask", shape, compared),
            lambda: f"({compared()} {self.pick('&', '&', '|', '^')} {self.mask(shape, depth - 1)})",
            lambda: f"(unsigned({self.index(shape, depth - 1)}) < {self.pick(9, 50)})",
            lambda: f"(~{self.mask(shape, depth - 1)})",
            lambda: f"(({self.value(shape, depth - 1)} & 3) != 0)",
        )

    def pointer(self, shape):
        def fresh():
            return f"({self.pick('table', 'other_table')} + {self.pick(0, 300, 700)})"

        offset = self.pick("{}", "{}", "wide({})").format(self.index(shape))
        return f"({self.pick(fresh(), self.known('pointer', shape, fresh))} + {offset})"

    def masked_load(self, pointer, shape, other):
        pointer = self.whole(pointer, shape)
        if self.draws.random() < 0.3:
            return f"tl.load({pointer})"
        return f"tl.load({pointer}, {self.mask(shape, 1)}, {other})"

    def distinct_places(self, shape):
        """No two are the same, and all are in the program's own part of `work` or `alias`."""
        terms, stride = [], self.pick(1, 1, 1, 2)
        for axis in self.draws.sample(range(len(shape)), len(shape)):
            at, size = self.coordinate(axis, shape), shape[axis]
            at = self.pick(at, at, at, f"({size - 1} - {at})", f"rem({at} + n, {size})")
            terms.append(f"{at} * {stride}")
            stride = stride * size + self.pick(0, 0, 1)
        start = self.pick("0", "1", "n", f"({self.pick(*self.scalars)} & 7)")
        return f"({' + '.join([self.pick('work', 'work', 'alias'), start, *terms])})"

    def load(self, shape):
        if self.draws.random() < 0.2:
            pointer = f"({self.pick('octets', 'longs')} + 400 + {self.index(shape)})"
            return f"as_int({self.masked_load(pointer, shape, self.pick(0, -3))})"
        pointer = self.either(
            lambda: self.pointer(shape),
            lambda: self.pointer(shape),
            lambda: self.distinct_places(shape),
            lambda: f"(work + ({self.pick(self.index, self.value)(shape, 1)} & 255))",
        )
        return self.masked_load(pointer, shape, self.pick(0, -3, self.index(shape, 0)))

    def block(self, shape, depth):
        return self.whole(self.value(shape, depth), shape)

    def reduction(self, shape, depth):
        axis, size = self.draws.randint(0, len(shape)), self.pick(*self.sizes)
        if len(shape) > 2 or math.prod(shape) * size > MOST_ELEMENTS:
            return self.load(shape)
        source = self.block((*shape[:axis], size, *shape[axis:]), depth)
        fold = self.pick("sum", "sum", "max", "min", "argmax")
        if fold != "argmax" and self.pick(False, True):
            return f"as_int(tl.{fold}(as_float({source} & 15), {axis}))"
        return f"tl.{fold}({source}, {axis})"

    def factor_block(self, shape, depth):
        return self.either(
            lambda: self.masked_load(
                f"(floats + 500 + {self.index(shape, 1)})", shape, self.pick(0, 2)
            ),
            lambda: f"as_float({self.block(shape, depth)} & 7)",
            lambda: f"{self.factor_block(shape[::-1], depth)}.T",
        )

    def product(self, shape, depth, *total):
        inner = self.pick(16, 32)
        factors = [self.factor_block(own, depth) for own in ((shape[0], inner), (inner, shape[1]))]
        return f"tl.dot({', '.join([*factors, *total])})"

    def rearranged(self, shape, depth):
        if not shape:
            return self.reduction(shape, depth)
        axis, source = self.draws.randrange(len(shape)), self.block(shape, depth)
        order = self.draws.sample(range(len(shape)), len(shape))
        before = tuple(shape[order.index(own)] for own in range(len(shape)))
        picks = f"{self.whole(self.index(shape, 1), shape)} & {shape[axis] - 1}"
        return self.either(
            lambda: f"tl.cumsum({source}, {axis}, {self.pick(False, True)})",
            lambda: f"({source} - tl.expand_dims(tl.max({source}, {axis}), {axis}))",
            lambda: f"tl.split(tl.join({source}, {self.block(shape, 0)}) + 1)[{self.pick(0, 1)}]",
            lambda: f"as_int(tl.log2(tl.exp2(as_float({source} & 7)) * 2) + 0.5)",
            lambda: f"returned({self.mask((), 0)}, {source}, {self.block(shape, 0)})",
            lambda: f"tl.gather({source}, {picks}, {axis})",
            lambda: f"tl.permute({self.block(before, depth)}, {tuple(order)})",
            lambda: f"tl.reshape({self.block(before, depth)}, {shape})",
            lambda: f"as_int({self.product(shape, 0)})" if len(shape) == 2 else source,
        )

    def value(self, shape, depth=2):
        def known():
            return self.known("value", shape, lambda: self.index(shape, 1))

        def operand():
            return self.value(shape, depth - 1)

        if depth == 0:
            return known()
        return self.either(
            known,
            lambda: self.load(shape),
            lambda: self.load(shape),
            lambda: f"({operand()} {self.pick('+', '-', '*', '^')} {operand()})",
            lambda: f"({operand()} + {self.load(shape)})",
            lambda: f"tl.where({self.mask(shape, 1)}, {operand()}, {operand()})",
            lambda: self.reduction(shape, depth - 1),
            lambda: self.rearranged(shape, depth - 1),
        )

    def say(self, line):
        self.lines.append("    " * self.depth + line)

    def define(self):
        kind, shape = self.pick("index", "value", "value", "value", "mask", "pointer"), self.shape()
        name = f"{kind}{len(self.lines)}"
        self.say(f"{name} = {self.whole(getattr(self, kind)(shape), shape)}")
        self.variables.append(Variable(name, kind, shape))

    def update(self):
        name, kind, shape = self.pick(*self.variables)
        twin = self.pick(*(v.name for v in self.variables if (v.kind, v.shape) == (kind, shape)))
        if twin != name:
            self.say(f"{name}, {twin} = {twin}, {name}")
        if kind != "mask" and self.draws.random() < 0.6:
            step = self.value(shape) if kind == "value" else self.pick(16, "n", self.affine(shape))
            self.say(f"{name} = {name} + {step}")
        elif twin == name:
            self.say(f"{name} = {self.whole(getattr(self, kind)(shape), shape)}")

    def store(self):
        shape = self.shape()
        mask = self.pick("None", self.mask(shape, 1))
        call = self.pick(*["tl.store"] * 7, "tl.atomic_add")
        self.say(f"{call}({self.distinct_places(shape)}, {self.block(shape, 2)}, {mask})")

    def overwrite(self):
        """Stores over what has just been loaded, before that is used."""
        shape, name = self.shape(), f"loaded{len(self.lines)}"
        loads = [self.masked_load(self.distinct_places(shape), shape, 0) for _ in range(2)]
        self.say(f"{name} = {loads[0]} + {self.value(shape, 0)}")
        self.say(f"tl.store({self.distinct_places(shape)}, {loads[1]} + 1)")
        self.report(Variable(name, "value", shape))

    def report(self, variable=None):
        name, kind, shape = variable or self.pick(*self.variables)
        self.say(f"out = put(out, {f'tl.load({name})' if kind == 'pointer' else name})")
        self.room += self.trips * math.prod(shape)

    @contextmanager
    def nested(self, header, trips=1, counter=None):
        self.say(header)
        saved = self.variables[:], self.scalars[:], self.depth, self.trips
        self.depth, self.trips = self.depth + 1, self.trips * trips
        self.scalars += [counter] * 2 if counter else []
        yield
        self.variables, self.scalars, self.depth, self.trips = saved

    def body(self):
        self.update()
        for _ in range(self.pick(0, 1, 2, 3)):
            self.statement()

    def loop(self):
        counter = f"k{len(self.lines)}"
        bounds = self.pick("3", "rem(n, 5)", "program, 4", "7, 0, -2", "m, m + 20, 8")
        with self.nested(f"for {counter} in range({bounds}):", MOST_TRIPS, counter):
            self.body()

    def while_loop(self):
        counter = f"k{len(self.lines)}"
        self.say(f"{counter} = {self.value((), 1)} & 3")
        with self.nested(f"while {counter} < {MOST_TRIPS - 1}:", MOST_TRIPS, counter):
            self.body()
            self.say(f"{counter} = {counter} + 1")

    def summed_products(self):
        shape, name, counter = self.shape(2), f"total{len(self.lines)}", f"k{len(self.lines)}"
        self.say(f"{name} = {self.factor_block(shape, 0)}")
        with self.nested(f"for {counter} in range(rem(n, 5)):", MOST_TRIPS, counter):
            self.say(f"{name} = {self.product(shape, 0, self.pick(name, name, f'{name} * 2'))}")
            self.update()
        self.say(f"{name} = as_int({name})")
        self.variables.append(Variable(name, "value", shape))

    def branch(self):
        with self.nested(f"if {self.mask((), 1)}:"):
            self.body()
        if self.pick(False, True):
            with self.nested("else:"):
                self.body()

    def leave(self):
        if self.depth == 1:
            with self.nested(f"if (program == 1) & {self.mask((), 0)}:"):
                self.report()
                self.say("return")

    def statement(self):
        plain = [self.define, self.define, self.update, self.store, self.overwrite, self.report]
        plain.append(self.pick(self.define, self.leave))
        compound = [self.loop, self.loop, self.while_loop, self.summed_products, self.branch]
        self.either(*plain * self.depth, *(compound if self.depth < 3 else ()))

    def source(self):
        for step in [self.define] * 3 + [self.statement] * 4:
            step()
        for variable in self.variables:
            self.report(variable)
        head = [
            "@jit",
            "def kernel(out, work, alias, table, other_table, floats, octets, longs, n, m):",
            "    program = tl.program_id(0)",
            f"    out = out + program * {self.room}",
            f"    work, alias = work + program * {WORK}, alias + program * {WORK}",
        ]
        return "\n".join([*head, *self.lines, ""])


@triton.jit
def div(left, right):
    return left // right


@triton.jit
def rem(left, right):
    return left % right


@triton.jit
def narrow(value):
    return value.to(tl.int8).to(tl.int32)


@triton.jit
def wide(value):
    return value.to(tl.int64)


@triton.jit
def as_float(value):
    return value.to(tl.float32)


@triton.jit
def as_int(value):
    return value.to(tl.int32)


@triton.jit
def unsigned(value):
    return value.to(tl.uint32).to(tl.int64)


@triton.jit
def returned(condition, first, second):
    if condition:
        return first
    return second + 1


ON_NPU = {
    "tl": tl,
    "put": put,
    "jit": triton.jit(do_not_specialize=["n", "m"], do_not_specialize_on_alignment=["alias"]),
    **{own.__name__: own for own in (div, rem, narrow, wide, as_float, as_int, unsigned, returned)},
}


class Pointer:
    def __init__(self, array, offsets=0):
        self.array, self.offsets = array, np.asarray(offsets, np.int64)

    def __add__(self, offsets):
        return Pointer(self.array, self.offsets + offsets)

    def __getitem__(self, axes):
        return Pointer(self.array, self.offsets[axes])

    @property
    def T(self):
        return Pointer(self.array, self.offsets.T)

    def load(self, mask=True, other=0):
        inside = (self.offsets >= 0) & (self.offsets < len(self.array))
        found = np.where(inside, self.array[np.where(inside, self.offsets, 0)], 0)
        return np.where(mask, found, other).astype(self.array.dtype)

    def store(self, value, mask=None):
        offsets, value, mask = np.broadcast_arrays(self.offsets, value, mask is None or mask)
        self.array[offsets[mask]] = value[mask]

    def put(self, value):
        (self + np.arange(value.size)).store(value.flatten())
        return self + value.size


def _also_on_pointers(function):
    def reshaped(value, shape):
        if isinstance(value, Pointer):
            return Pointer(value.array, function(value.offsets, shape))
        return function(value, shape)

    return reshaped


def _cumsum(value, axis, reverse):
    if reverse:
        return np.flip(_cumsum(np.flip(value, axis), axis, False), axis)
    return np.cumsum(value, axis, np.int32)


def on_numpy(program):
    shared = ("where", "minimum", "maximum", "max", "min", "expand_dims", "exp2", "log2")
    language = SimpleNamespace(
        **{name: getattr(np, name) for name in shared},
        program_id=lambda axis: np.int32(program),
        arange=lambda start, end: np.arange(start, end, dtype=np.int32),
        load=Pointer.load,
        store=Pointer.store,
        atomic_add=lambda pointer, value, mask: pointer.store(pointer.load() + value, mask),
        broadcast_to=_also_on_pointers(np.broadcast_to),
        reshape=_also_on_pointers(np.reshape),
        permute=np.transpose,
        gather=np.take_along_axis,
        sum=lambda value, axis: np.sum(value, axis, value.dtype),
        argmax=lambda value, axis: np.argmax(value, axis).astype(np.int32),
        cumsum=_cumsum,
        join=lambda *halves: np.stack(halves, -1),
        split=lambda pairs: np.moveaxis(pairs, -1, 0),
        dot=lambda left, right, total=0: left @ right + total,
    )
    return {
        "tl": language,
        "put": Pointer.put,
        "jit": lambda function: function,
        "range": lambda *bounds: map(np.int32, range(*bounds)),
        "div": lambda left, right: (left - np.fmod(left, right)) // right,
        "rem": np.fmod,
        "unsigned": lambda value: value.astype(np.uint32).astype(np.int64),
        "returned": returned.fn,
        "narrow": lambda value: value.astype(np.int8).astype(np.int32),
        "wide": lambda value: value.astype(np.int64),
        "as_float": lambda value: value.astype(np.float32),
        "as_int": lambda value: value.astype(np.int32),
    }


def check(seed, folder):
    writer, path = Writer(seed), Path(folder) / f"kernel_{seed}.py"
    path.write_text(writer.source())
    kernel = runpy.run_path(path, ON_NPU)["kernel"]
    models = [runpy.run_path(path, on_numpy(program))["kernel"] for program in range(PROGRAMS)]
    draws = np.random.default_rng(seed)
    for overlaps in (False, True, False, True):
        sizes = [PROGRAMS * writer.room, *[PROGRAMS * WORK] * 2, *[TABLE] * 2]
        arrays = [draws.integers(-99, 99, size, np.int32) for size in sizes]
        arrays += [draws.integers(-3, 4, TABLE).astype(own) for own in ("f4", "i1", "i8")]
        tensors = [torch.from_numpy(array).npu() for array in arrays]
        if overlaps:
            arrays[2], tensors[2] = arrays[1][SHIFT:], tensors[1][SHIFT:]
        n, m = draws.integers(1, 40, dtype=np.int32), draws.integers(-20, 20, dtype=np.int32)
        with np.errstate(over="ignore"):
            for model in models:
                model(*map(Pointer, arrays), n, m)
        kernel[(PROGRAMS,)](*tensors, int(n), int(m))
        for tensor, array in zip(tensors, arrays, strict=True):
            np.testing.assert_array_equal(tensor.cpu(), array, f"{path}, with {n=} and {m=}")


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    kept = tempfile.mkdtemp(prefix="triton_programs")
    for seed in range(first, first + count):
        check(seed, kept)
    print(f"{count} programs agree; they are in {kept}")
