#pragma once

#include <filesystem>

namespace spillway::gpu {

/// The absolute path of the folder that holds libspillway, and so its modules and helpers.
std::filesystem::path library_folder();

}  // namespace spillway::gpu
