#include "rows/row_layout.h"

#include <algorithm>
#include <array>
#include <stdexcept>

namespace trt_fuse {

RowLayout::RowLayout(Shape result, std::initializer_list<Shape> operands)
    : rows(1), channels(result.back()) {
  for (int64_t const extent : result.first(result.size() - 1)) rows *= extent;
  if (rows == 0) return;

  // Walks outwards. `extent` and `outer_strides` describe the axis that is being gathered.
  std::array<int64_t, kMaxOperands> operand_rows;
  operand_rows.fill(1);
  int64_t extent = 1;
  for (size_t from_end = 1; from_end < result.size(); ++from_end) {
    int64_t const size = result.rbegin()[from_end];
    if (size == 1) continue;
    std::array<bool, kMaxOperands> varies{};
    std::ranges::transform(operands, varies.begin(), [&](Shape operand) {
      return from_end < operand.size() && operand.rbegin()[from_end] != 1;
    });
    bool const alike =
        std::ranges::equal(varies, outer_strides, {}, {}, [](int stride) { return stride != 0; });
    if (extent > 1 && !alike) {
      if (rows > INT32_MAX) throw std::invalid_argument("broadcasting takes at most 2^31 - 1 rows");
      inner[inner_axes].extent = Divisor(extent);
      std::ranges::copy(outer_strides, inner[inner_axes++].strides);
      extent = 1;
    }
    for (int i = 0; i < kMaxOperands; ++i) {
      if (extent == 1) outer_strides[i] = varies[i] ? operand_rows[i] : 0;
      if (varies[i]) operand_rows[i] *= size;
    }
    extent *= size;
  }
}

}  // namespace trt_fuse
