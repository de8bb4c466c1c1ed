#include "tracing.hpp"

namespace frames {

void trace_row(const view& seen, int row, std::uint8_t* rgb) {
  for (int column = 0; column < seen.area.width; ++column) {
    trace_pixel(seen, row * seen.area.width + column, rgb);
  }
}

}  // namespace frames
