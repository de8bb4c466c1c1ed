spillway_add_layer(spillway_gpu PkgConfig::hwloc Threads::Threads fmt::fmt)
