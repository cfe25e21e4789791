// RmsNorm(x, weight) = x / sqrt(mean(x^2) + epsilon) * weight, over the last axis.
#include "device/launch.cuh"
#include "device/team.cuh"
#include "tensorrt/op.h"

using namespace trt_fuse;

namespace {

// A block takes a row. Its threads are one team: eight layers of a warp each.
constexpr BlockShape kBlock{.lanes = kWarpSize, .layers = 8};

template <class T>
__global__ void rms_norm(T const* x, T const* weight, T* y, int64_t columns, float epsilon) {
  await_previous_kernel();
  x += blockIdx.x * columns;
  y += blockIdx.x * columns;

  Sums<1> squares;
  for (int64_t i = team_rank(); i < columns; i += team_size()) {
    squares.terms[0] += float(x[i]) * float(x[i]);
  }
  float const scale = rsqrtf(reduce_team(squares).terms[0] / columns + epsilon);
  for (int64_t i = team_rank(); i < columns; i += team_size()) {
    y[i] = T(float(x[i]) * scale * float(weight[i]));
  }
}

class RmsNorm final : public Op {
  float epsilon_ = 1e-6f;

 public:
  char const* name() const override { return "RmsNorm"; }
  int kernel_revision() const override { return 1; }

  std::vector<Attribute> attributes() override { return {{"epsilon", &epsilon_}}; }
  void check_attributes() const override { require(epsilon_ >= 0, "epsilon must be 0 or more"); }

  // There is one output, of the first input's type and shape, unless an op says otherwise.
  int input_count() const override { return 2; }

  bool accepts_input(int index, Tensors const& inputs) const override {
    Tensor const input = inputs[index];
    return input.is_float() && input.is_linear() && input.type == inputs[0].type;
  }

  void check_shapes(Tensors const& inputs) const override {
    require(inputs[0].rank() > 0 && may_match(inputs[1].shape, inputs[0].shape.last(1)),
            "weight must have one element for each of x's last axis");
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void* /*workspace*/,
              cudaStream_t stream) const override {
    Tensor const x = inputs[0];
    if (volume(x.shape) == 0) return;
    int64_t const columns = x.shape.back();
    LaunchShape const grid{.blocks = volume(x.shape) / columns, .block = kBlock};
    with_float_type(x.type, [&]<class T>(T) {
      trt_fuse::launch(rms_norm<T>, grid, stream, static_cast<T const*>(x.data),
                       static_cast<T const*>(inputs[1].data), static_cast<T*>(outputs[0].data),
                       columns, epsilon_);
    });
  }
};

}  // namespace

std::vector<OpFactory> trt_fuse::library_ops() { return {make_op<RmsNorm>}; }
