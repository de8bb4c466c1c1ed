# Sets SPILLWAY_HAS_CUDA. Without a toolkit, everything that runs on the host still builds.
option(SPILLWAY_CUDA "Build for NVIDIA GPUs, if a CUDA toolkit is found" ON)
set(SPILLWAY_HAS_CUDA OFF)

if(SPILLWAY_CUDA)
  # This also looks in /usr/local/cuda, and follows CUDAToolkit_ROOT.
  find_package(CUDAToolkit 13.0 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    if(NOT CMAKE_CUDA_COMPILER)
      set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
    endif()
    # Machine code for Hopper, and PTX that the driver compiles for any other card from Turing on.
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 90-real CACHE STRING "The GPUs to compile kernels for")
    set(CMAKE_CUDA_RUNTIME_LIBRARY None)
    set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
    enable_language(CUDA)
    set(SPILLWAY_HAS_CUDA ON)
  else()
    message(STATUS "No CUDA toolkit of version 13.0 or later: building for the host alone")
  endif()
endif()

# spillway_use_cuda(TARGET): lets it hold .cu files and call the CUDA runtime. It never links
# libcuda, without which a program would not start on a host that has no driver.
function(spillway_use_cuda target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  # CMake 3.25 does not know that nvcc has C++20.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  target_link_libraries(${target} PRIVATE CUDA::cudart)
endfunction()
