// Calls every virtual method of a plugin library's objects, as the SDK's headers lay them out.
// Needs no GPU: the tensors that are enqueued are empty.
#include <string_view>

#include "../native/expect.h"
#include "harness/layer.h"

using namespace std::literals;
using namespace trt_fuse;

trt::PluginTensorDesc tensor(std::initializer_list<int64_t> shape, trt::DataType type,
                             trt::TensorFormat format = trt::TensorFormat::kLINEAR) {
  trt::PluginTensorDesc descriptor{{}, type, format, 1};
  for (int64_t const extent : shape) descriptor.dims.d[descriptor.dims.nbDims++] = extent;
  return descriptor;
}

std::vector<int64_t> shape_of(trt::PluginTensorDesc const& tensor) {
  return {tensor.dims.d, tensor.dims.d + tensor.dims.nbDims};
}

template <class Step>
std::string error_of(Step step) {
  try {
    step();
    return "";
  } catch (std::exception const& error) {
    return error.what();
  }
}

void run_layer_norm(PluginLibrary const& library) {
  auto const inputs = [](int64_t images, int64_t parameters = 12) {
    return std::vector{tensor({images, 12, 3, 5}, trt::DataType::kHALF, trt::TensorFormat::kHWC8),
                       tensor({parameters}, trt::DataType::kFLOAT),
                       tensor({parameters}, trt::DataType::kFLOAT)};
  };
  int32_t const yes = 1;
  trt::PluginField const field{"output_transposed", &yes, trt::PluginFieldType::kINT32, 1};
  Layer layer(library, "TransposeLayerNorm", {1, &field}, inputs(0), inputs(4));
  EXPECT(std::string(layer.timing_cache_id()).find("output_transposed=1") != std::string::npos);

  Descriptors const outputs = layer.set_shapes(inputs(0));
  EXPECT(outputs.size() == 2 && outputs[1].type == trt::DataType::kHALF);
  EXPECT(shape_of(outputs[0]) == (std::vector<int64_t>{0, 3, 5, 12}));
  void* const nothing[3]{};
  EXPECT(error_of([&] { layer.enqueue(nothing, nothing, nullptr, nullptr); }).empty());

  // Each of these reaches one method's own check, so that a neighbour's success can't stand in.
  EXPECT(!error_of([&] {
            Layer(library, "TransposeLayerNorm", {}, inputs(1, 7), inputs(1, 7));
          }).empty());
  Layer dynamic(library, "TransposeLayerNorm", {}, inputs(1, 1), inputs(1, 12));
  EXPECT(error_of([&] { dynamic.set_shapes(inputs(1, 7)); }).ends_with("for each channel"));
}

void run_loss(PluginLibrary const& library) {
  std::vector const inputs{tensor({100000, 7}, trt::DataType::kBF16),
                           tensor({100000}, trt::DataType::kINT64)};
  Layer layer(library, "SoftmaxCrossEntropy", {}, inputs, inputs);
  EXPECT(shape_of(layer.set_shapes(inputs)[0]) == std::vector<int64_t>{1});
  EXPECT(layer.workspace_bytes() >= 800000 && layer.workspace_bytes() < 900000);
}

// The methods that the host has no use for.
void call_the_rest(PluginLibrary const& library) {
  trt::IPluginCreatorV3One& creator = library.creator("TransposeLayerNorm");
  EXPECT(creator.getPluginVersion() == "1"sv && creator.getPluginNamespace() == "trt_fuse"sv);
  EXPECT(creator.getFieldNames()->fields[0].name == "epsilon"sv);

  std::unique_ptr<trt::IPluginV3> const plugin(
      creator.createPlugin("layer", nullptr, trt::TensorRTPhase::kBUILD));
  auto* const build = dynamic_cast<trt::IPluginV3OneBuild*>(
      plugin->getCapabilityInterface(trt::PluginCapabilityType::kBUILD));
  EXPECT(build != nullptr);
  EXPECT(build->getValidTactics(nullptr, 0) == 0);
  EXPECT(build->getFormatCombinationLimit() == 100);
  EXPECT(std::string_view(build->getMetadataString()).starts_with("epsilon=1e-05"));
}

int main(int, char** arguments) {
  PluginLibrary const library(arguments[1]);
  run_layer_norm(library);
  run_loss(library);
  call_the_rest(library);
  return failures > 0;
}
