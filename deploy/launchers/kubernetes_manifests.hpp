#pragma once

#include "deploy/launchers/launch_request.hpp"

namespace spillway::deploy {

struct kubernetes_job {
  /// Of the Job, and of its Service, Secret and ConfigMap.
  std::string name;
  /// The PersistentVolumeClaim, and the run folder as the pods see it.
  std::string volume;
  std::string out;
  std::string yaml;
  /// The plug-ins and inputs that are too large for a manifest, or that this host does not have.
  std::vector<std::string> left_out;
};

kubernetes_job make_kubernetes_job(launch_request request);

}  // namespace spillway::deploy
