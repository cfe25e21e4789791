"""The benchmark cases, peers and targets of `attention_8bit`."""

from trt_fuse.bench.case import Case

CASES: list[Case] = []
