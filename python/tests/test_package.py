"""The installed wheel: its command, its stubs, its examples and the manual's programs."""

import ast
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import DEVICE, run

import gin_rt

ROOT = Path(__file__).parents[2]
GIN = Path(sys.executable).with_name("gin")


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_command_starts_copies_of_itself():
    command = [GIN, "bench", "allreduce", "--processes", "--sizes", "1K", "--iters", "2", "--json"]
    rows = [json.loads(line) for line in output_of(*command).splitlines()]
    assert [row["wrong"] for row in rows] == [0]
    assert subprocess.run([GIN, "bench", "nothing"], capture_output=True, check=False).returncode == 2


def test_the_module_holds_its_ptx_and_links_no_framework_or_driver():
    library = Path(gin_rt._native.__file__)
    assert library.name.endswith(".abi3.so")
    assert b".target sm_90" in library.read_bytes()
    assert not re.search("torch|cuda|ibverbs|python", re.sub("=>.*", "", output_of("ldd", library)))


def test_numpy_alone_needs_no_torch():
    program = """
import sys, gin_rt
comm = gin_rt.Communicator(device="cpu")
data = comm.empty(3)
data[:] = comm.rank + 1
comm.all_reduce(data)
assert "torch" not in sys.modules
sys.stdout.write(f"{data.tolist()}")
"""
    assert output_of(GIN, "run", "-n", "2", "--", sys.executable, "-c", program) == "[3.0, 3.0, 3.0]" * 2


def parameters_in_stub(function):
    arguments = function.args
    listed = [
        *arguments.posonlyargs,
        *arguments.args,
        arguments.vararg,
        *arguments.kwonlyargs,
        arguments.kwarg,
    ]
    return [argument.arg for argument in listed if argument and argument.arg not in ("self", "cls")]


def test_the_stubs_have_the_modules_names_and_parameters():
    def compare(stub, real):
        declared = {node.name: node for node in stub.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        public = {name for name in vars(real) if not name.startswith("_")}
        assert {name for name in declared if not name.startswith("_")} == public
        for name in public:
            member = getattr(real, name)
            if isinstance(declared[name], ast.ClassDef):
                compare(declared[name], member)
            elif callable(member):
                parameters = [name for name in inspect.signature(member).parameters if name != "self"]
                assert parameters_in_stub(declared[name]) == parameters, name

    compare(ast.parse(Path(gin_rt.__file__).with_name("_native.pyi").read_text()), gin_rt._native)


def test_a_kv_cache_is_handed_over_under_torchrun():
    example = ROOT / "python/examples/kv_cache.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    assert "attention is right" in output_of(*torchrun, "--nproc-per-node=2", example)


def test_torch_finds_the_backend_with_no_import():
    if torch.__version__ < "2.14":
        pytest.skip("torch has no entry points for backends")
    program = """
import torch.distributed as dist
dist.init_process_group("gin", store=dist.HashStore(), rank=0, world_size=1)
print(type(dist.group.WORLD).__name__)
"""
    assert "ProcessGroupGin" in output_of(sys.executable, "-c", program)


def manual(page):
    return (ROOT / f"docs/{page}.md").read_text()


def execute(program):
    exec(program, {"__name__": "__main__"})  # noqa: S102


@pytest.mark.parametrize(
    "program",
    re.findall("```python\n(.*?)```", manual("python") + manual("pytorch"), re.DOTALL),
    ids=lambda _: "program",
)
def test_the_manuals_programs_run(program):
    run(4, execute, program, env={"GIN_BACKEND": DEVICE.split(":")[0]})
