#pragma once

namespace trt_fuse {

enum class Norm { kLayer, kRms };

}  // namespace trt_fuse
