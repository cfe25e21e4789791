// The part of TensorRT's binary interface that an IPluginV3 needs. It is the same from 10.0 to
// 11.x, so one binary serves both and users need no SDK.
//
// Only layout matters: the order of virtual methods and members, and the values of enums. The
// namespaces are TensorRT's too, because a dynamic_cast inside it compares type names.
// tests/abi holds all of this to an SDK's headers.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace nvinfer1 {

enum class APILanguage : int32_t { kCPP = 0 };
enum class DataType : int32_t {
  kFLOAT = 0,
  kHALF = 1,
  kINT32 = 3,
  kFP8 = 6,
  kBF16 = 7,
  kINT64 = 8
};
enum class DimensionOperation : int32_t {
  kSUM = 0,
  kPROD = 1,
  kMAX = 2,
  kMIN = 3,
  kSUB = 4,
  kFLOOR_DIV = 7,
  kCEIL_DIV = 8
};
enum class PluginCapabilityType : int32_t { kCORE = 0, kBUILD = 1, kRUNTIME = 2 };
enum class TensorFormat : int32_t { kLINEAR = 0, kHWC8 = 2 };
enum class TensorRTPhase : int32_t { kBUILD = 0, kRUNTIME = 1 };
enum class PluginFieldType : int32_t {
  kFLOAT32 = 1,
  kFLOAT64 = 2,
  kINT32 = 5,
  kCHAR = 6,
  kINT64 = 10,
};

struct Dims {
  static constexpr int32_t MAX_DIMS = 8;
  int32_t nbDims;
  int64_t d[MAX_DIMS];
};

struct PluginTensorDesc {
  Dims dims;
  DataType type;
  TensorFormat format;
  float scale;
};

struct DynamicPluginTensorDesc {
  PluginTensorDesc desc;
  Dims min;
  Dims max;
  Dims opt;
};

struct PluginField {
  char const* name;
  void const* data;
  PluginFieldType type;
  int32_t length;
};

struct PluginFieldCollection {
  int32_t nbFields;
  PluginField const* fields;
};

struct InterfaceInfo {
  char const* kind;
  int32_t major;
  int32_t minor;
};

class IDimensionExpr;
class IErrorRecorder;
class IGpuAllocator;
class ILoggerFinder;

// Shape expressions are handles: their virtual methods are on the object that mImpl points to.
namespace apiv {

struct VDimensionExpr {
  virtual ~VDimensionExpr() = default;
  virtual bool isConstant() const = 0;
  virtual int64_t getConstantValue() const = 0;
  virtual bool isSizeTensor() const = 0;
};

struct VExprBuilder {
  virtual ~VExprBuilder() = default;
  virtual IDimensionExpr const* constant(int64_t) = 0;
  virtual IDimensionExpr const* operation(DimensionOperation, IDimensionExpr const&,
                                          IDimensionExpr const&) = 0;
  virtual IDimensionExpr const* declareSizeTensor(int32_t, IDimensionExpr const&,
                                                  IDimensionExpr const&) = 0;
};

}  // namespace apiv

class IDimensionExpr {
 protected:
  virtual ~IDimensionExpr() = default;
  apiv::VDimensionExpr* mImpl;

 public:
  auto isConstant() const { return mImpl->isConstant(); }
  auto getConstantValue() const { return mImpl->getConstantValue(); }
};

class IExprBuilder {
 protected:
  virtual ~IExprBuilder() = default;
  apiv::VExprBuilder* mImpl;

 public:
  auto constant(int64_t extent) { return mImpl->constant(extent); }
  auto operation(DimensionOperation kind, IDimensionExpr const& left, IDimensionExpr const& right) {
    return mImpl->operation(kind, left, right);
  }
};

struct DimsExprs {
  int32_t nbDims;
  IDimensionExpr const* d[Dims::MAX_DIMS];
};

struct IPluginResourceContext {
  virtual IGpuAllocator* getGpuAllocator() const noexcept = 0;
  virtual IErrorRecorder* getErrorRecorder() const noexcept = 0;
  virtual ~IPluginResourceContext() = default;
};

struct IVersionedInterface {
  virtual APILanguage getAPILanguage() const noexcept { return {}; }
  virtual InterfaceInfo getInterfaceInfo() const noexcept = 0;
  virtual ~IVersionedInterface() = default;
};

inline namespace v_1_0 {

struct IPluginCapability : IVersionedInterface {};
struct IPluginCreatorInterface : IVersionedInterface {};

struct IPluginV3 : IVersionedInterface {
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN", 1, 0}; }
  virtual IPluginCapability* getCapabilityInterface(PluginCapabilityType) noexcept = 0;
  virtual IPluginV3* clone() noexcept = 0;
};

struct IPluginV3OneCore : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual char const* getPluginName() const noexcept = 0;
  virtual char const* getPluginVersion() const noexcept = 0;
  virtual char const* getPluginNamespace() const noexcept = 0;
};

// In the next two, each array of tensors is followed or matched by a count: inputs, then outputs.
struct IPluginV3OneBuild : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
  virtual int32_t configurePlugin(DynamicPluginTensorDesc const*, int32_t,
                                  DynamicPluginTensorDesc const*, int32_t) noexcept = 0;
  virtual int32_t getOutputDataTypes(DataType*, int32_t, DataType const*,
                                     int32_t) const noexcept = 0;
  virtual int32_t getOutputShapes(DimsExprs const*, int32_t, DimsExprs const*, int32_t, DimsExprs*,
                                  int32_t, IExprBuilder&) noexcept = 0;
  virtual bool supportsFormatCombination(int32_t, DynamicPluginTensorDesc const*, int32_t,
                                         int32_t) noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual size_t getWorkspaceSize(DynamicPluginTensorDesc const*, int32_t,
                                  DynamicPluginTensorDesc const*, int32_t) const noexcept = 0;
  virtual int32_t getValidTactics(int32_t*, int32_t) noexcept = 0;
  virtual int32_t getNbTactics() noexcept = 0;
  virtual char const* getTimingCacheID() noexcept = 0;
  virtual int32_t getFormatCombinationLimit() noexcept = 0;
  virtual char const* getMetadataString() noexcept = 0;
};

struct IPluginV3OneRuntime : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const noexcept override {
    return {"PLUGIN_V3ONE_RUNTIME", 1, 0};
  }
  virtual int32_t setTactic(int32_t) noexcept = 0;
  virtual int32_t onShapeChange(PluginTensorDesc const*, int32_t, PluginTensorDesc const*,
                                int32_t) noexcept = 0;
  virtual int32_t enqueue(PluginTensorDesc const*, PluginTensorDesc const*, void const* const*,
                          void* const*, void*, cudaStream_t) noexcept = 0;
  virtual IPluginV3* attachToContext(IPluginResourceContext*) noexcept = 0;
  virtual PluginFieldCollection const* getFieldsToSerialize() noexcept = 0;
};

struct IPluginCreatorV3One : IPluginCreatorInterface {
  InterfaceInfo getInterfaceInfo() const noexcept override {
    return {"PLUGIN CREATOR_V3ONE", 1, 0};
  }
  virtual IPluginV3* createPlugin(char const*, PluginFieldCollection const*,
                                  TensorRTPhase) noexcept = 0;
  virtual PluginFieldCollection const* getFieldNames() noexcept = 0;
  virtual char const* getPluginName() const noexcept = 0;
  virtual char const* getPluginVersion() const noexcept = 0;
  virtual char const* getPluginNamespace() const noexcept = 0;
};

}  // namespace v_1_0
}  // namespace nvinfer1
