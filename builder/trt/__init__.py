"""Calls TensorRT or TensorRT-RTX. The jobs here run in a child process, through `run_in_child`."""
