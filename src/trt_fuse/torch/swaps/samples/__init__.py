"""The swaps for the sample models in trt_fuse.models."""
