// Every size, offset, enum value, vtable position and type name in abi.h, against the SDK's.
#include <cxxabi.h>

#include <bit>
#include <cstring>
#include <typeinfo>

#include "../native/expect.h"
#include "tensorrt/registry.h"

namespace ours {
#include "tensorrt/abi.h"
}

namespace sdk = nvinfer1;
namespace own = ours::nvinfer1;

// In the Itanium ABI, a pointer to a virtual method holds 1 + the method's offset in the vtable.
template <class Method>
int slot_of(Method method) {
  struct Representation {
    ptrdiff_t offset, adjustment;
  };
  return std::bit_cast<Representation>(method).offset / sizeof(void*);
}

std::string name_of(std::type_info const& type) {
  char* const demangled = abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr);
  std::string name = demangled;
  std::free(demangled);
  for (size_t at; (at = name.find("ours::")) != name.npos;) name.erase(at, std::strlen("ours::"));
  return name;
}

#define SAME_VALUE(name) EXPECT(int(sdk::name) == int(own::name))
#define SAME_SIZE(type) EXPECT(sizeof(sdk::type) == sizeof(own::type))
#define SAME_CLASS(type) \
  SAME_SIZE(type) EXPECT(name_of(typeid(sdk::type)) == name_of(typeid(own::type)))
#define SAME_MEMBER(type, member)                                    \
  EXPECT(offsetof(sdk::type, member) == offsetof(own::type, member)) \
  SAME_SIZE(type::member) SAME_SIZE(type)
#define SAME_SLOT(method) EXPECT(slot_of(&sdk::method) == slot_of(&own::method))

void compare_enums() {
  SAME_VALUE(APILanguage::kCPP);
  SAME_VALUE(DataType::kFLOAT);
  SAME_VALUE(DataType::kHALF);
  SAME_VALUE(DataType::kINT32);
  SAME_VALUE(DataType::kFP8);
  SAME_VALUE(DataType::kBF16);
  SAME_VALUE(DataType::kINT64);
  SAME_VALUE(DimensionOperation::kSUM);
  SAME_VALUE(DimensionOperation::kPROD);
  SAME_VALUE(DimensionOperation::kMAX);
  SAME_VALUE(DimensionOperation::kMIN);
  SAME_VALUE(DimensionOperation::kSUB);
  SAME_VALUE(DimensionOperation::kFLOOR_DIV);
  SAME_VALUE(DimensionOperation::kCEIL_DIV);
  SAME_VALUE(PluginCapabilityType::kCORE);
  SAME_VALUE(PluginCapabilityType::kBUILD);
  SAME_VALUE(PluginCapabilityType::kRUNTIME);
  SAME_VALUE(PluginFieldType::kFLOAT32);
  SAME_VALUE(PluginFieldType::kFLOAT64);
  SAME_VALUE(PluginFieldType::kINT32);
  SAME_VALUE(PluginFieldType::kCHAR);
  SAME_VALUE(PluginFieldType::kINT64);
  SAME_VALUE(TensorFormat::kLINEAR);
  SAME_VALUE(TensorFormat::kHWC8);
  SAME_VALUE(TensorRTPhase::kBUILD);
  SAME_VALUE(TensorRTPhase::kRUNTIME);
}

void compare_structs() {
  SAME_MEMBER(Dims, nbDims);
  SAME_MEMBER(Dims, d);
  SAME_MEMBER(DimsExprs, nbDims);
  SAME_MEMBER(DimsExprs, d);
  SAME_MEMBER(PluginTensorDesc, dims);
  SAME_MEMBER(PluginTensorDesc, type);
  SAME_MEMBER(PluginTensorDesc, format);
  SAME_MEMBER(PluginTensorDesc, scale);
  SAME_MEMBER(DynamicPluginTensorDesc, desc);
  SAME_MEMBER(DynamicPluginTensorDesc, min);
  SAME_MEMBER(DynamicPluginTensorDesc, max);
  SAME_MEMBER(DynamicPluginTensorDesc, opt);
  SAME_MEMBER(PluginField, name);
  SAME_MEMBER(PluginField, data);
  SAME_MEMBER(PluginField, type);
  SAME_MEMBER(PluginField, length);
  SAME_MEMBER(PluginFieldCollection, nbFields);
  SAME_MEMBER(PluginFieldCollection, fields);
  SAME_MEMBER(InterfaceInfo, kind);
  SAME_MEMBER(InterfaceInfo, major);
  SAME_MEMBER(InterfaceInfo, minor);
}

// slots.cpp calls the plugin's own methods. These are the ones that the plugin calls, or might.
void compare_classes() {
  SAME_CLASS(IVersionedInterface);
  SAME_CLASS(IPluginCapability);
  SAME_CLASS(IPluginCreatorInterface);
  SAME_CLASS(IPluginCreatorV3One);
  SAME_CLASS(IPluginV3);
  SAME_CLASS(IPluginV3OneCore);
  SAME_CLASS(IPluginV3OneBuild);
  SAME_CLASS(IPluginV3OneRuntime);
  SAME_CLASS(IDimensionExpr);
  SAME_CLASS(IExprBuilder);
  SAME_SLOT(apiv::VDimensionExpr::isConstant);
  SAME_SLOT(apiv::VDimensionExpr::getConstantValue);
  SAME_SLOT(apiv::VDimensionExpr::isSizeTensor);
  SAME_SLOT(apiv::VExprBuilder::constant);
  SAME_SLOT(apiv::VExprBuilder::operation);
  SAME_SLOT(apiv::VExprBuilder::declareSizeTensor);
  SAME_SLOT(IPluginResourceContext::getGpuAllocator);
  SAME_SLOT(IPluginResourceContext::getErrorRecorder);
}

void compare_registry() {
  using Register = bool (sdk::IPluginRegistry::*)(sdk::IPluginCreatorInterface&, char const*);
  int matching_versions = 0;
  for (trt_fuse::RegistrySlots const& slots : trt_fuse::kRegistrySlots) {
    if (slots.major_version != NV_TENSORRT_MAJOR) continue;
    ++matching_versions;
    EXPECT(slots.register_creator == slot_of<Register>(&sdk::IPluginRegistry::registerCreator));
    EXPECT(slots.get_creator == slot_of(&sdk::IPluginRegistry::getCreator));
  }
  EXPECT(matching_versions == 1);
}

int main() {
  compare_enums();
  compare_structs();
  compare_classes();
  compare_registry();
  return failures > 0;
}
