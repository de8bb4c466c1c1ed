spillway_add_layer(spillway_transport spillway_gpu PkgConfig::ucx CapnProto::capnp)
add_custom_target(spillway_schemas)
