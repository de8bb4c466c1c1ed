#pragma once

#include "runtime/host/descriptor.hpp"

namespace spillway::deploy {

using spillway::checked;
using spillway::descriptor;
using spillway::make_pipe;
using spillway::pipe_ends;
using spillway::write_all;

}  // namespace spillway::deploy
