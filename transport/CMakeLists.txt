# Generated code is included as <schemas/NAME.capnp.h>, and is held to no warnings of ours.
set(CAPNPC_OUTPUT_DIR ${CMAKE_CURRENT_BINARY_DIR})
capnp_generate_cpp(schema_sources schema_headers schemas/peer_message.capnp)
add_custom_target(spillway_schemas DEPENDS ${schema_sources} ${schema_headers})

spillway_add_layer(spillway_transport spillway_gpu PkgConfig::ucx CapnProto::capnp)
target_sources(spillway_transport PRIVATE ${schema_sources})
target_include_directories(spillway_transport SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
add_dependencies(spillway_transport spillway_schemas)
