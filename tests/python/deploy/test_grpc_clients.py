"""A buffer's life through clients that know nothing of commd."""

import json
import sys

from daemon import ROOT
from programs import need, run

KEY = {"key": {"name": "tp0"}}
SIZES = {"max_tokens": 16, "hidden": 64, "dtype": "D_TYPE_BFLOAT16"}


def live_a_life(host, call):
    call("CreateBuffer", KEY | {"spec": {"world_size": 2, "all_reduce": SIZES}})
    assert host.describe("tp0")["spec"]["all_reduce"]["max_tokens"] == "16"
    report = call("ResizeBuffer", KEY | {"max_tokens": 65536})["report"]
    assert int(report["bytes_after"]) > int(report["bytes_before"])
    assert host.describe("tp0")["spec"]["all_reduce"]["max_tokens"] == "65536"
    assert call("DestroyBuffer", KEY) == {"existed": True}
    assert host.buffers() == []


def test_grpcurl(host):
    need("grpcurl")

    def call(method, request, service="commd.v1.BufferService"):
        where = f"unix://{host.socket}", f"{service}/{method}"
        return json.loads(run("grpcurl", "-plaintext", "-d", json.dumps(request), *where))

    assert call("Check", {}, "grpc.health.v1.Health") == {"status": "SERVING"}
    live_a_life(host, call)


CALL = """
import grpc, sys
from google.protobuf import json_format
from commd.v1 import buffer_service_pb2 as messages
_, socket, method, text = sys.argv
request = json_format.Parse(text, getattr(messages, f"{method}Request")())
channel = grpc.insecure_channel(f"unix:{socket}")
reply = channel.unary_unary(f"/commd.v1.BufferService/{method}")(request.SerializeToString())
response = getattr(messages, f"{method}Response").FromString(reply)
print(json_format.MessageToJson(response, preserving_proto_field_name=True))
"""


def test_grpcio(host, tmp_path):
    protos = [path.relative_to(ROOT / "proto") for path in ROOT.glob("proto/commd/v1/*.proto")]
    run("protoc", f"--python_out={tmp_path}", *protos, cwd=ROOT / "proto")

    def call(method, request):
        arguments = host.socket, method, json.dumps(request)
        return json.loads(run(sys.executable, "-E", "-c", CALL, *arguments, cwd=tmp_path))

    live_a_life(host, call)
