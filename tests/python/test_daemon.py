"""commd as a process and as a gRPC server."""

import os
import queue
import socket
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory

import commd
from daemon import BIN, wait_until
from threads import in_background, join


def start_another(*args, env=None):
    return subprocess.run(
        [BIN / "commd", *args], env=env, capture_output=True, text=True, timeout=20, check=False
    )


def test_a_second_daemon_leaves_the_first_alone(host):
    second = start_another("--socket", host.socket)
    assert second.returncode == 1
    assert "another commd is serving" in second.stderr
    assert host.buffers() == []


def test_stopping_removes_the_sockets_and_a_join_waits_only_for_its_timeout(host):
    waiting = in_background(join, host, 0, 2, join_timeout=5)
    wait_until(lambda: host.buffers() == ["tp"])
    assert host.stop() == 0
    with pytest.raises(commd.UnavailableError, match="cannot reach a daemon"):
        waiting.result()
    assert not [path for path in host.socket.parent.iterdir() if path.is_socket()]


def test_a_new_daemon_takes_over_a_killed_ones_path(host):
    host.process.kill()
    host.process.wait()
    host.start()
    assert host.buffers() == []


def test_a_file_at_the_socket_path_is_not_destroyed(tmp_path):
    path = tmp_path / "notes"
    path.write_text("keep")
    assert "is not a socket" in start_another("--socket", path).stderr
    assert path.read_text() == "keep"


def test_other_users_cannot_connect(host):
    assert host.socket.stat().st_mode & 0o007 == 0


@pytest.fixture
def channel(host):
    with grpc.insecure_channel(
        f"unix:{host.socket}", [("grpc.default_authority", "commd")]
    ) as opened:
        yield opened


@pytest.fixture
def messages(channel):
    """Makes the service's messages, knowing them only by reflection."""
    reflection = pytest.importorskip("grpc_reflection.v1alpha.proto_reflection_descriptor_database")
    database = reflection.ProtoReflectionDescriptorDatabase(channel)
    assert "commd.v1.BufferService" in database.get_services()
    pool = descriptor_pool.DescriptorPool(database)
    return lambda name: message_factory.GetMessageClass(
        pool.FindMessageTypeByName(f"commd.v1.{name}")
    )


def test_it_answers_health_checks(channel):
    health = pytest.importorskip("grpc_health.v1.health_pb2")
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    for service in ("", "commd.v1.BufferService"):
        reply = check(health.HealthCheckRequest(service=service).SerializeToString())
        assert (
            health.HealthCheckResponse.FromString(reply).status
            == health.HealthCheckResponse.SERVING
        )


SPEC = {"world_size": 1, "all_reduce": {"max_tokens": 4, "hidden": 8, "dtype": "D_TYPE_FLOAT32"}}


def test_plain_grpc_creates_a_buffer_and_gets_status_codes(host, channel, messages):
    def create(spec):
        request = json_format.ParseDict(
            {"key": {"name": "tp"}, "spec": spec}, messages("CreateBufferRequest")()
        )
        channel.unary_unary("/commd.v1.BufferService/CreateBuffer")(request.SerializeToString())

    create(SPEC)
    assert host.buffers() == ["tp"]
    for spec, code in [
        ({}, "INVALID_ARGUMENT"),
        (SPEC | {"launch": 9}, "INVALID_ARGUMENT"),
        (SPEC | {"world_size": 2}, "ALREADY_EXISTS"),
    ]:
        with pytest.raises(grpc.RpcError) as failure:
            create(spec)
        assert failure.value.code().name == code


JOIN = {
    "key": {"name": "tp"},
    "spec": SPEC,
    "layout_version": 9,
    "join_timeout_ms": 20000,
    "device": {"uuid": "host"},
}


def attach(channel, messages, **fields):
    """The first answer to a Join, or its error."""
    request = json_format.ParseDict({"join": JOIN | fields}, messages("AttachRequest")())
    call, requests = channel.stream_stream("/commd.v1.BufferService/Attach"), queue.Queue()
    requests.put(request.SerializeToString())
    try:
        return messages("AttachResponse").FromString(next(call(iter(requests.get, None))))
    except grpc.RpcError as error:
        return error.details()
    finally:
        requests.put(None)  # A stream that ends has given up.


def test_client_and_daemon_agree_on_a_layout_or_say_which_to_upgrade(channel, messages):
    for version, older in [(8, "client"), (10, "daemon")]:
        refusal = attach(channel, messages, layout_version=version)
        assert refusal.endswith(f"version {version} and the daemon 9; upgrade the {older}")
    assert attach(channel, messages).grant.membership.layout_version == 9


def test_a_returning_worker_is_not_taken_at_its_word(host, channel, messages):
    group = json_format.MessageToDict(attach(channel, messages).grant.membership)
    wait_until(lambda: host.buffers() == [])
    assert "destroyed or given up" in attach(channel, messages, returning=group)
    group["groupId"] = 1
    assert attach(channel, messages, returning=group).HasField("handback")
    for lie, words in [
        ({"layout": {}}, "do not add up"),
        ({"deviceUuids": []}, "contradicts itself"),
        ({"launch": 9}, "contradicts itself"),
        ({"layoutVersion": group["layoutVersion"] + 1}, "upgrade the daemon"),
    ]:
        assert words in attach(channel, messages, returning=group | lie)
    assert host.buffers() == []


def test_a_returning_worker_must_have_the_ranks_of_the_record(host, channel, messages):
    group = json_format.MessageToDict(attach(channel, messages).grant.membership) | {"groupId": 1}
    wait_until(lambda: host.buffers() == [])
    host.json("create", "tp", "--world-size=2", "--max-tokens=4", "--hidden=8")
    host.stop()
    record = host.socket.with_suffix(".sock.state") / "default.d" / "tp.json"
    record.write_text(record.read_text().replace("{", '{"group_id": 1,', 1))
    host.start()
    with grpc.insecure_channel(f"unix:{host.socket}", [("grpc.default_authority", "again")]) as new:
        assert "another group took its name" in attach(new, messages, returning=group)


def test_a_token_buys_descriptors_once(host, channel, messages):
    def redeem(token):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(f"{host.socket}.fds")
            connection.send(b"\0" + token)
            fds = socket.recv_fds(connection, 1, 64)[1]
        for fd in fds:
            socket.close(fd)
        return len(fds)

    def requests():
        yield json_format.ParseDict({"join": JOIN}, messages("AttachRequest")()).SerializeToString()
        wait_until(lambda: finished)

    finished = False
    replies = channel.stream_stream("/commd.v1.BufferService/Attach")(requests())
    token = messages("AttachResponse").FromString(next(replies)).grant.token
    assert [redeem(bytes(16)), redeem(token + b"x"), redeem(token), redeem(token)] == [0, 0, 5, 0]
    finished = True
    wait_until(lambda: host.buffers() == [])


@pytest.mark.parametrize(
    ("result", "words"),
    [(3, "did not start"), (802, "did not start"), (803, "did not start"), (None, "be loaded")],
    ids=["uninitialised", "not_ready", "mismatch", "damaged"],
)
def test_auto_does_not_serve_from_the_cpu_if_the_driver_is_broken(tmp_path, result, words):
    driver = BIN.parent / "lib/libbroken_driver.so"
    if not driver.exists():
        pytest.skip("needs the tests' build, with CUDA")
    (tmp_path / "libcuda.so.1").write_bytes(driver.read_bytes()[: None if result else 20])
    env = {"LD_LIBRARY_PATH": str(tmp_path), "BROKEN_DRIVER_RESULT": str(result)}
    daemon = start_another("--socket", tmp_path / "s", env=os.environ | env)
    assert daemon.returncode == 1
    assert words in daemon.stderr
    assert "--backend host" in daemon.stderr
