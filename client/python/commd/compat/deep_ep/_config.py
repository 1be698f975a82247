"""DeepEP's tuning object and size hints. Of all this, commd uses only `num_sms`."""

from dataclasses import dataclass


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def aligned(counts: list[int], step: int) -> list[int]:
    return counts if step == 1 else [round_up(count, step) for count in counts]


@dataclass
class Config:
    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        nodes = max(num_ranks // 8, 1)
        queue = 4 * (2 * nodes + 3) + self.num_max_nvl_chunked_recv_tokens * (hidden_bytes + 2056)
        return round_up(self.num_sms // 2 * min(num_ranks, 8) * queue, 128)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        if num_ranks <= 8:
            return 0
        tokens = round_up(
            self.num_max_rdma_chunked_recv_tokens, self.num_max_rdma_chunked_send_tokens
        )
        queue = 144 + 2 * tokens * (hidden_bytes + 2072)
        return round_up(self.num_sms // 2 * (num_ranks // 8) * queue, 128)


def low_latency_size_hint(max_tokens: int, hidden: int, experts: int) -> int:
    dispatched = 16 + max(2 * hidden, hidden + hidden // 32)
    combined = 2 * hidden + hidden // 32
    sent = max_tokens * max(dispatched, experts * combined)
    received = experts * max_tokens * max(dispatched, combined)
    return 128 * (2 * (sent + received + round_up(4 * experts, 128)) // 128 + 1)
