"""The worker of `host_platform`. What commd leaves goes through Gloo."""

from unittest import mock

import torch
from vllm.distributed.device_communicators import pynccl
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def __init__(self, *arguments, **options):
        torch.ops._C.init_cpu_memory_env = mock.Mock()
        torch.cuda.get_device_capability = mock.Mock(return_value=(8, 0))
        pynccl.PyNcclCommunicator = mock.Mock(return_value=mock.Mock(disabled=True, world_size=0))
        super().__init__(*arguments, **options)
        self.parallel_config.disable_custom_all_reduce = False
