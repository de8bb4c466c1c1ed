spillway_add_layer(spillway_gpu PkgConfig::hwloc Threads::Threads fmt::fmt ${CMAKE_DL_LIBS})
target_compile_definitions(spillway_gpu PRIVATE SPILLWAY_HAS_CUDA=$<BOOL:${SPILLWAY_HAS_CUDA}>)

if(SPILLWAY_HAS_CUDA)
  # The back end's logic, which the tests also link against a stand-in for CUDA.
  file(GLOB logic CONFIGURE_DEPENDS cuda/*.cpp)
  add_library(spillway_cuda_logic OBJECT ${logic})
  target_compile_features(spillway_cuda_logic PUBLIC cxx_std_20)
  target_include_directories(spillway_cuda_logic PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(spillway_cuda_logic PUBLIC CUDA::toolkit Threads::Threads fmt::fmt)
  set_target_properties(spillway_cuda_logic PROPERTIES CXX_VISIBILITY_PRESET hidden)
  if(SPILLWAY_SANITIZERS)
    # It finds NVML's calls by name, and does not know their handles' types.
    target_compile_options(spillway_cuda_logic PRIVATE -fno-sanitize=function)
  endif()

  add_library(spillway_cuda MODULE cuda/system/burn_kernel.cu cuda/system/system.cpp)
  spillway_use_cuda(spillway_cuda)
  target_link_libraries(spillway_cuda PRIVATE spillway_cuda_logic ${CMAKE_DL_LIBS})
  target_link_options(spillway_cuda PRIVATE LINKER:--no-undefined)

  add_executable(spillway_gpu_survey survey_helper/main.cpp backend.cpp survey_text.cpp)
  target_compile_features(spillway_gpu_survey PRIVATE cxx_std_20)
  target_include_directories(spillway_gpu_survey PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(spillway_gpu_survey PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(spillway_gpu_survey PROPERTIES
    OUTPUT_NAME spillway-gpu-survey RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})

  # libspillway looks for both in its own folder.
  add_dependencies(spillway spillway_cuda spillway_gpu_survey)
endif()
