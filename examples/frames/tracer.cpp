#include "tracer.hpp"

#include <algorithm>

#include "cuda/module.hpp"
#include "cuda/trace_pixels.hpp"
#include "stage_kit/stage_kit.hpp"

namespace frames {
namespace {

void trace_on_gpu(const view& seen, std::uint8_t* rgb, spillway::context& ctx) {
  static const auto launch = reinterpret_cast<decltype(&frames_launch)>(
      upscale::cuda_entry_point(upscale::plugin_folder() / "libframes_cuda.so", "frames_launch"));
  // About what the SMs hold at once. Short launches let an owner have lent SMs back soon.
  const int at_once = 512 * ctx.sm_count();
  const int pixels = seen.area.width * seen.area.height;
  for (int first = 0; first < pixels; first += at_once) {
    const int count = std::min(at_once, pixels - first);
    if (const char* fault = launch(seen, first, count, rgb, ctx.stream())) {
      throw std::runtime_error(std::string("cannot launch the tracer: ") + fault);
    }
    ctx.pace();
  }
}

}  // namespace

spillway::tensor traced(const view& seen, spillway::context& ctx) {
  spillway::tensor result =
      ctx.allocate(spillway::dtype::uint8, {seen.area.height, seen.area.width, 3});
  auto* rgb = static_cast<std::uint8_t*>(result.mutable_data());
  if (ctx.on_gpu()) {
    trace_on_gpu(seen, rgb, ctx);
  } else {
    ctx.parallel_for(seen.area.height,
                     [&](std::size_t row) { trace_row(seen, static_cast<int>(row), rgb); });
  }
  return result;
}

}  // namespace frames
