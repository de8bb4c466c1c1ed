#include "gpu/library_folder.hpp"

#include <dlfcn.h>

namespace spillway::gpu {

std::filesystem::path library_folder() {
  // Not a function's address, which may be that of a stub in the program.
  static constexpr char inside_the_library = 0;
  Dl_info library{};
  dladdr(&inside_the_library, &library);
  return std::filesystem::absolute(library.dli_fname).parent_path();
}

}  // namespace spillway::gpu
