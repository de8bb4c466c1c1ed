#pragma once

#include "runtime/cluster/setback.hpp"

// A setback on the control channel, between processes that have the same plan.
namespace spillway::deploy {

json pack_figures(const std::vector<node_progress>& nodes, const plan& planned);
std::vector<node_progress> unpack_figures(const json& packed, const plan& planned);
json pack_setback(const setback& met, const plan& planned);
setback unpack_setback(const json& packed, const plan& planned);

}  // namespace spillway::deploy
