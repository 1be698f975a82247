"""FastDeploy's calls, with Paddle's tensors and groups and no PyTorch."""

import importlib.util
import os
import sys

import numpy as np
import pytest

import commd.compat
from commd.moe import LayerConfig, ParallelConfig, QuantConfig, make_prepare_finalize
from daemon import shared_bytes
from programs import free_ports
from ranks import run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="no Paddle")
IDS = np.array([[[0, 3], [2, -1], [1, 0]], [[3, 2], [0, 2], [-1, -1]]])
X = np.random.default_rng(0).integers(-4, 5, (2, 3, 256)).astype(np.float32)


def floats(tensor):
    return tensor.astype("float32").numpy()


def all_reduce(paddle, group, rank):
    with paddle.use_compat_guard(enable=True, scope={"flashinfer"}):
        import flashinfer.comm as comm

    handles, table = comm.trtllm_create_ipc_workspace_for_all_reduce_fusion(
        rank, 2, 2048, 256, group=group, use_fp32_lamport=False
    )
    x, residual, weight = (paddle.to_tensor(t).astype("bfloat16") for t in (X[rank], X[0], X[1, 0]))
    normed, summed = paddle.empty_like(x), paddle.empty_like(x)
    comm.trtllm_allreduce_fusion(
        allreduce_in=x,
        world_size=2,
        world_rank=rank,
        token_num=3,
        hidden_dim=256,
        workspace_ptrs=table,
        launch_with_pdl=True,
        use_oneshot=None,
        trigger_completion_at_end=False,
        fp32_acc=False,
        pattern_code=comm.AllReduceFusionPattern.kARResidualRMSNorm,
        allreduce_out=None,
        residual_in=residual,
        residual_out=summed,
        norm_out=normed,
        quant_out=None,
        scale_out=None,
        rms_gamma=weight,
        rms_eps=1e-6,
        scale_factor=None,
        layout_code=None,
    )
    comm.trtllm_destroy_ipc_workspace_for_all_reduce(handles, group=group)
    hidden = X.sum(0) + X[0]
    wanted = hidden / np.sqrt((hidden**2).mean(-1, keepdims=True) + 1e-6) * X[1, 0]
    for got in [
        (normed, summed),
        commd.compat.allreduce_residual_rmsnorm(group, x, residual, weight),
    ]:
        np.testing.assert_allclose(floats(got[0]), wanted, rtol=2**-8)
        np.testing.assert_array_equal(floats(got[1]), hidden)
    commd.compat.cleanup_workspaces()


def mixed_role(paddle, group, rank):
    from paddle.distributed.communication import deep_ep

    x, ids = paddle.to_tensor(X[rank]).astype("bfloat16"), paddle.to_tensor(IDS[rank])
    weights = paddle.full([3, 2], 0.5)
    whole = X[rank] * (IDS[rank] >= 0).sum(-1, keepdims=True) / 2
    by_expert = [X[(expert == IDS).any(-1)] for expert in (2 * rank, 2 * rank + 1)]
    for version in ("3.1.0", paddle.__version__):
        paddle.__version__ = version
        hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(4, 256, group.world_size, 4)
        buffer = deep_ep.Buffer(group, 1 << 30, hint, low_latency_mode=True, num_qps_per_rank=24)
        buffer.set_num_sms(14)
        buffer.barrier_all()

        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 4)
        rows, local, got_weights, counts, handle, _ = buffer.dispatch(
            x=x,
            num_tokens_per_rank=per_rank,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            config=deep_ep.Config(24, 6, 256),
            async_finish=True,
            topk_idx=ids,
            topk_weights=weights,
            previous_event=buffer.capture(),
        )
        np.testing.assert_array_equal(floats(rows), X[(rank == IDS // 2).any(-1)])
        assert (counts, local.dtype) == ([len(rows) for rows in by_expert], paddle.int64)
        assert handle[0][1, rank] == rows.shape[0]
        rows = (rows.astype("float32") * got_weights.sum(-1, keepdim=True)).astype("bfloat16")
        np.testing.assert_array_equal(floats(buffer.combine(x=rows, handle=handle)[0]), whole)

        buffer.clean_low_latency_buffer(4, 256, 4)
        buffer.barrier_all()
        scale = paddle.to_tensor([1 / 127, 2 / 127, 4 / 127, 8 / 127])
        for expertwise, fp8 in [
            (None, False),
            (None, True),
            (scale, False),
            (scale * 127 / 448, True),
        ]:
            got, counts, handle, _, hook = buffer.low_latency_dispatch(
                x, ids, expertwise, 4, 4, use_fp8=fp8, async_finish=False, return_recv_hook=True
            )
            hook()
            if expertwise is not None:
                assert got.dtype == (paddle.float8_e4m3fn if fp8 else paddle.int8)
                rows = floats(got) / np.array([1, 2])[:, None, None] / 4**rank
            else:
                rows = floats(got[0]) * got[1].numpy().repeat(128, -1) if fp8 else floats(got)
            for expert, wanted in enumerate(by_expert):
                np.testing.assert_array_equal(rows[expert, : int(counts[expert])].round(), wanted)
            if version == "3.1.0":
                tokens_there, ranges, most, experts = handle
                assert (ranges.numpy() & 0xFFFFFFFF).sum(-1).tolist() == counts.tolist()
                handle = tokens_there, ranges, most, None, experts
            assert len(handle) == 5
            rows = paddle.to_tensor(rows.round().astype(np.float32)).astype("bfloat16")
            out = paddle.empty_like(x) if fp8 else None
            y, _, hook = buffer.low_latency_combine(
                rows, ids.clone(), weights, handle, return_recv_hook=True, out=out
            )
            hook()
            np.testing.assert_array_equal(floats(y), whole)
        del buffer
        assert shared_bytes(os.getpid()) == 0


def the_factory(paddle, group, rank):
    x, ids = paddle.to_tensor(X[rank]).astype("bfloat16"), paddle.to_tensor(IDS[rank])
    layer = LayerConfig(256, 4, 2, 4)
    for backend in ("deepep_high_throughput", "mori", "allgather_reducescatter", "batched"):
        exchange = make_prepare_finalize(ParallelConfig(backend, group), layer, QuantConfig())
        got = exchange.prepare(x, ids, paddle.ones([3, 2]))
        rows = got.x
        if got.topk_idx is not None:
            mine = (got.topk_idx >= 2 * rank) & (got.topk_idx < 2 * rank + 2)
            rows = (rows.astype("float32") * mine.astype("float32").sum(-1, keepdim=True)).astype(
                "bfloat16"
            )
        wanted = X[rank] * (IDS[rank] >= 0).sum(-1, keepdims=True)
        np.testing.assert_array_equal(floats(exchange.finalize(rows, got)), wanted)
        exchange.close()


class NoTorch:
    def find_spec(self, name, path, target=None):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'", name=name)


def worker(rank, endpoints):
    assert "torch" not in sys.modules
    sys.meta_path.insert(0, NoTorch())
    os.environ |= {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoints[rank]}
    commd.compat.install()
    import paddle

    paddle.distributed.init_parallel_env()
    group = paddle.distributed.new_group([0, 1])
    for scenario in (all_reduce, mixed_role, the_factory):
        scenario(paddle, group, rank)
    paddle.distributed.barrier()


def test_fastdeploys_calls(host):
    endpoints = [f"127.0.0.1:{port}" for port in free_ports(2)]
    env = {"PADDLE_TRAINERS_NUM": "2", "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints)}
    env |= {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", "COMMD_TIMEOUT": "30"}
    run_ranks(worker, 2, endpoints, env=host.env | env)
