find_package(ZLIB REQUIRED)

# The tracer and the movie file, which know nothing of Spillway.
add_library(frames_core STATIC animated_png.cpp scene.cpp tracing.cpp)
target_compile_options(frames_core PRIVATE -O3 -fno-math-errno -fno-semantic-interposition)
target_include_directories(frames_core PUBLIC .)
target_link_libraries(frames_core PUBLIC upscale_core ZLIB::ZLIB)

spillway_add_plugin(frames stages.cpp tracer.cpp)
target_link_libraries(frames PRIVATE frames_core upscale_stage_kit)

if(SPILLWAY_HAS_CUDA)
  # Not a plug-in itself: the plug-in loads it from beside itself, on a GPU alone.
  spillway_add_plugin(frames_cuda cuda/trace_pixels.cu)
  spillway_use_cuda(frames_cuda)
  target_include_directories(frames_cuda PRIVATE . ../upscale)
  add_dependencies(frames frames_cuda)
endif()
