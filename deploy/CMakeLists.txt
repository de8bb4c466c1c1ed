spillway_add_layer(spillway_deploy spillway_runtime yaml-cpp)
target_compile_definitions(spillway_deploy PUBLIC SPILLWAY_VERSION="${PROJECT_VERSION}")
