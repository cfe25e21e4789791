import trt_fuse

SOFT_GATE = trt_fuse.Kernel(
    "soft_gate",
    source=r"""
        __global__ void soft_gate(Input0 gate, Input1 up, Output0 y) {
          int64_t const i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
          if (i < y.size()) y[i] = gate[i] / (1 + fabsf(gate[i])) * up[i];
        }
    """,
    definition="""
        <domain: "mine", opset_import: ["" : 18]>
        SoftGate (gate, up) => (y) {
            soft = Softsign(gate)
            y = Mul(soft, up)
        }
    """,
    outputs=lambda gate, up: [gate.shape],
    blocks=lambda gate, up: gate.size.ceil_div(128),
    threads=128,
    shared_bytes=0,
    requires=lambda gate, up: {"equal shapes": (gate.shape, up.shape)},
    dtypes=["float32", "float16"],
    ranks=[2],
    patterns=[],
    examples=[{"gate": ("float16", (4, 8)), "up": ("float16", (4, 8))}],
)
