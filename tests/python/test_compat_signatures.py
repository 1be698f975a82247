"""Each drop-in takes what the pinned release of its original takes."""

import ast
import inspect

import pytest

from commd.compat import beam, deep_ep, flashinfer_comm, vllm
from commd.compat._vllm_sleep import EXTENSIONS
from engine_parts import SITE, SOURCES

pytestmark = pytest.mark.skipif(not SITE.exists(), reason="tests/run fetches the originals")

COMM, COMMUNICATORS = SITE / "flashinfer/comm", SITE / "vllm/distributed/device_communicators"
# SGLang's DeepEP has put these among DeepEP's own. It passes them by name.
INSERTED = {"use_fabric", "x_global_scale", "use_nvfp4"}


def definitions(path, owner=None):
    body = ast.parse(path.read_text()).body
    if owner is not None:
        body = next(node.body for node in body if getattr(node, "name", None) == owner)
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef)}


def check(ours, theirs):
    parameters = inspect.signature(ours).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    arguments, unbound = theirs.args, INSERTED | {"self", "cls"}
    in_order = [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    wanted = [argument.arg for argument in arguments.args if argument.arg not in unbound]
    got = [name for name in in_order if name not in unbound][: len(wanted)]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        wanted = wanted[: len(got)]
    assert got == wanted, theirs.name

    defaults = [*zip(reversed(arguments.args), reversed(arguments.defaults), strict=False)]
    defaults += zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    for argument, default in defaults:
        assert argument.arg in parameters or takes_any, (theirs.name, argument.arg)
        if argument.arg in parameters and isinstance(default, ast.Constant):
            assert parameters[argument.arg].default == default.value, (theirs.name, argument.arg)


def test_flashinfer():
    theirs = {}
    for name in ("allreduce", "trtllm_ar", "cuda_ipc", "vllm_ar"):
        theirs |= definitions(COMM / f"{name}.py")
    for name in flashinfer_comm.__all__:
        if inspect.isfunction(ours := getattr(flashinfer_comm, name)):
            check(ours, theirs[name.removeprefix("vllm_")])
    for node in ast.parse((COMM / "trtllm_ar.py").read_text()).body:
        if isinstance(node, ast.ClassDef) and node.name in flashinfer_comm.__all__:
            for line in (line for line in node.body if isinstance(line, ast.Assign)):
                ours = getattr(getattr(flashinfer_comm, node.name), line.targets[0].id)
                assert ours == line.value.value


@pytest.mark.parametrize(
    ("owner", "file"),
    [
        ("Buffer", "buffers/legacy.py"),
        ("ElasticBuffer", "buffers/elastic.py"),
        ("EventOverlap", "utils/event.py"),
    ],
)
def test_deep_ep(owner, file):
    for name, theirs in definitions(SOURCES / "deep_ep" / file, owner).items():
        if name in ("__init__", "__call__") or not name.startswith("_"):
            check(getattr(getattr(deep_ep, owner), name), theirs)


def test_vllm():
    for ours, file in [
        (vllm.CustomAllreduce, "custom_all_reduce"),
        (EXTENSIONS["CudaCommunicator"], "cuda_communicator"),
    ]:
        owner = "CustomAllreduce" if ours is vllm.CustomAllreduce else "CudaCommunicator"
        theirs = definitions(COMMUNICATORS / f"{file}.py", owner)
        shared = [name for name in dir(ours) if name in theirs and not name.startswith("_")]
        assert len(shared) >= 4
        for name in shared:
            check(getattr(ours, name), theirs[name])
    path = SITE / "vllm/models/beam/nvidia/allreduce.py"
    check(beam.BeamAllReduceWorkspace.create, definitions(path, "BeamAllReduceWorkspace")["create"])
    for name in beam.__all__[1:]:
        check(getattr(beam, name), definitions(path)[name])
