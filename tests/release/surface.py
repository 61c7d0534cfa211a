"""Describes what a release promises: its C and Python APIs, a seed's numbers and saved tensors.

`python tests/release/surface.py FOLDER` pins the installed build, for the tests beside it.
"""

import enum
import hashlib
import importlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.nn import functional as F

import torch_cairn  # noqa: F401

INCLUDE = Path(__file__).parents[2] / "include"
MODULES = [
    "torch_cairn",
    *(f"torch.npu{part}" for part in ("", ".amp", ".graphs", ".memory", ".placement")),
    *(f"torch.npu.{part}" for part in ("random", "streams")),
    *(f"torch_npu{part}" for part in ("", ".profiler", ".contrib.transfer_to_npu")),
    *(f"torch_npu.testing.{part}" for part in ("testcase", "common_utils")),
]


def c_api():
    """One macro call for each header, enum value, struct, field and function."""
    headers = re.findall(r'#include "(cairn/\w+\.h)"', (INCLUDE / "cairn/cairn.h").read_text())
    text = "".join((INCLUDE / header).read_text() for header in headers)
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    rows = [("VALUE", name, name) for name in re.findall(r"#define (CAIRN_\w+) \d+", text)]
    for body in re.findall(r"enum (?:\w+ )?\{(.*?)\}", text, re.DOTALL):
        rows += [("VALUE", name, name) for name in re.findall(r"(?:^|,)\s*(CAIRN_\w+)", body)]
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text, re.DOTALL):
        rows.append(("STRUCT", name, f"sizeof({name})"))
        for kind, fields in re.findall(r"((?:const )?\w+) ([^;]+);", body):
            for stars, field, length in re.findall(r"(\**)(\w+)(\[\w+\])?", fields):
                words = f"{name}, {field}, {kind} {stars}{length}".strip()
                rows.append(("FIELD", words, f"offsetof({name}, {field})"))
    numbers = _evaluate([expression for _, _, expression in rows])
    lines = [f'#include "{header}"' for header in headers]
    lines += [f"{row[0]}({row[1]}, {number})" for row, number in zip(rows, numbers, strict=True)]
    text = re.sub(r"\s+", " ", re.sub(r"#.*", "", text))
    for result, name, given in re.findall(r"typedef ([\w *]+?) ?\(\*(\w+)\)(\(.*?\));", text):
        lines.append(f"CALLBACK({name}, {result}, {given})")
    functions = r"(?:CAIRN_API|static inline) ([\w *]+?) ?(\w+)(\(.*?\))(?:;| \{)"
    for result, name, given in re.findall(functions, text):
        lines.append(f"FUNCTION({name}, {result}, {given.replace('( ', '(')})")
    return "\n".join(lines) + "\n"


def _evaluate(expressions):
    prints = "".join(f'printf("%ld\\n", (long)({expression}));' for expression in expressions)
    source = f"#include <stdio.h>\n#include <cairn/cairn.h>\nint main(void) {{{prints}}}"
    with tempfile.TemporaryDirectory() as folder:
        build = ["cc", f"-I{INCLUDE}", "-xc", "-", "-o", f"{folder}/probe"]
        subprocess.run(build, input=source, text=True, check=True)
        return subprocess.check_output(f"{folder}/probe", text=True).split()


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith(("torch_cairn", "torch_npu"))


def _parameters(function):
    """Each is a name, a kind and a default, which is None where there is none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default).split(" at 0x")[0]]
        for p in inspect.signature(function).parameters.values()
    ]


def _describe(name, value, found):
    if isinstance(value, enum.EnumMeta):
        found |= {f"{name}.{member.name}": repr(member.value) for member in value}
    elif inspect.isclass(value) and _is_ours(value):
        found[name] = "class"
        for member in dir(value):
            if not member.startswith("_") or member in ("__init__", "__new__", "__call__"):
                own = getattr(value, member)
                if _is_ours(own.fget if isinstance(own, property) else own):
                    _describe(f"{name}.{member}", own, found)
    elif inspect.isfunction(value) and _is_ours(value):
        found[name] = _parameters(value)
    else:
        found[name] = "present"


def python_api():
    """Maps each public name to its parameters, its value or what it is."""
    found = {}
    for path in MODULES:
        # Importing this one would redirect torch.cuda for good.
        if path.endswith("transfer_to_npu"):
            found[path] = "present" if importlib.util.find_spec(path) else None
            continue
        module = importlib.import_module(path)
        own = [name for name, value in vars(module).items() if _is_ours(value)]
        for name in getattr(module, "__all__", own):
            if not name.startswith("_"):
                _describe(f"{path}.{name}", getattr(module, name), found)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("npu::"):
            schema = torch._C._get_schema(*name.partition(".")[::2])
            found[f"{name} results"] = ", ".join(str(result.type) for result in schema.returns)
            found[name] = [
                [
                    f"{argument.type} {argument.name}",
                    "KEYWORD_ONLY" if argument.kwarg_only else "POSITIONAL_OR_KEYWORD",
                    repr(argument.default_value) if argument.has_default_value() else None,
                ]
                for argument in schema.arguments
            ]
    for function in (torch.npu.runtime_stats, torch.npu.memory_stats, torch.npu.placement.stats):
        found |= {f"{function.__name__}()[{key}]": "present" for key in function()}
    return found


def _draws():
    def blank(dtype=torch.float32):
        return torch.empty(7, 151, dtype=dtype, device="npu")

    weights = torch.arange(1, 41, dtype=torch.float32, device="npu").view(2, 20)
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        yield f"uniform {dtype}", blank(dtype).uniform_(-1, 3)
        yield f"exponential {dtype}", blank(dtype).exponential_(2)
        # A float64 value's last bit comes from the maths library that the build found.
        yield f"normal {dtype}", blank(dtype).normal_(1, 2).float()
        yield f"dropout {dtype}", F.dropout(blank(dtype).fill_(1), 0.3)
    yield "rand", torch.rand(1000, device="npu")
    yield "randn", torch.randn(1000, device="npu")
    yield "randint", torch.randint(-5, 1 << 40, (1000,), device="npu")
    yield "random_", blank(torch.int32).random_()
    yield "bernoulli of a number", blank().bernoulli_(0.4)
    yield "bernoulli of a tensor", torch.bernoulli(weights / 41)
    yield "randperm", torch.randperm(1000, device="npu")
    yield "multinomial", weights.multinomial(9)
    yield "multinomial with replacement", weights.multinomial(99, replacement=True)
    scores, picks = torch.zeros(1, 2, 40, 40, device="npu"), torch.eye(40, device="npu")
    attended = F.scaled_dot_product_attention(scores, scores, scores + picks, dropout_p=0.5)
    yield "attention's dropout", attended > 0


def numbers():
    """For each random op in turn: a digest of its values, and the generator's state after it."""
    torch.manual_seed(0x1234_5678_9ABC)
    return {
        name: [
            hashlib.sha256(values.cpu().view(torch.uint8).numpy()).hexdigest()[:32],
            torch.npu.get_rng_state().numpy().tobytes().hex(),
        ]
        for name, values in _draws()
    }


def things_to_save():
    whole = torch.arange(-6, 6, device="npu").view(3, 4)
    dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.bool, torch.cfloat)
    generator = torch.Generator("npu").manual_seed(7)
    torch.rand(3, device="npu", generator=generator)
    return {
        "whole": whole,
        "view": whole[1:, ::2],
        "dtypes": [whole.to(dtype) for dtype in dtypes],
        "state": generator.get_state(),
        "next draw": torch.rand(5, device="npu", generator=generator),
    }


def _write_json(path, mapping):
    rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items())
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    release = Path(sys.argv[1])
    release.mkdir()
    (release / "c_api.def").write_text(c_api())
    _write_json(release / "python_api.json", python_api())
    _write_json(release / "numbers.json", numbers())
    torch.save(things_to_save(), release / "saved.pt")
