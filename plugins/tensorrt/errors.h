// No exception may cross into TensorRT, and its logger is out of reach: ILogger's layout differs
// between 10 and 11. So errors go to stderr, or to a handler that the calling thread has set.
#pragma once

#include <exception>

namespace trt_fuse {

using ErrorHandler = void (*)(char const* op, char const* message);

void set_error_handler(ErrorHandler handler) noexcept;
void report_error(char const* op, char const* message) noexcept;

// Returns body(), or reports what it threw and returns `on_error`.
template <class Result, class Body>
Result reporting_errors(char const* op, Result on_error, Body body) noexcept {
  try {
    return body();
  } catch (std::exception const& error) {
    report_error(op, error.what());
  } catch (...) {
    report_error(op, "it threw something other than a std::exception");
  }
  return on_error;
}

}  // namespace trt_fuse
