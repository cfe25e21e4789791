#include "rows/launch_rule.h"

#include "device/launch_sizes.h"

namespace trt_fuse {

RowPlan plan_rows(int64_t rows, int channels, int values_per_thread, ElementType type,
                  bool aligned) {
  int const threads = ceil_div(channels, values_per_thread);
  int const lanes = std::min<int64_t>(ceil_power_of_two(threads), kWarpSize);
  int const layers = std::min(ceil_div(threads, lanes), kRowThreads / kWarpSize);
  int const teams = floor_power_of_two(kSmallBlockThreads / (lanes * layers));
  bool const whole_vectors = aligned && channels % vector_width(type) == 0;
  return {.shape = {ceil_div(rows, teams), {lanes, teams, layers}},
          .in_registers = whole_vectors && threads <= kRowThreads};
}

}  // namespace trt_fuse
