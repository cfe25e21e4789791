"""Everything that calls TensorRT. Each job is for `run_in_child`, and alike on both backends."""
