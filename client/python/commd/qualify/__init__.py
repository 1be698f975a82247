"""`commd-qualify`: checks and times commd on a node, and writes a report. It needs PyTorch."""
