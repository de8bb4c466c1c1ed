#pragma once

#include "tracing.hpp"

/// The CUDA module's entry point. Starts to trace `count` pixels from `first` on, into `rgb` on the
/// GPU. Returns null, or why the launch failed.
extern "C" const char* frames_launch(const frames::view& seen, int first, int count,
                                     std::uint8_t* rgb, void* stream);
