add_subdirectory(upscale)
