"""Drop-in modules, for engines that were written for FlashInfer, DeepEP or kernels of their own."""

from commd.compat._one_call import allreduce_residual_rmsnorm, cleanup_workspaces
from commd.compat._takeover import install

__all__ = ["allreduce_residual_rmsnorm", "cleanup_workspaces", "install"]
