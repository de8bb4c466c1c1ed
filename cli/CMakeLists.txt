spillway_add_layer(spillway_cli spillway_deploy CLI11::CLI11)
target_compile_definitions(spillway_cli PRIVATE SPILLWAY_VERSION="${PROJECT_VERSION}")

add_executable(spillway_command main.cpp)
set_target_properties(spillway_command PROPERTIES OUTPUT_NAME spillway)
target_include_directories(spillway_command PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(spillway_command PRIVATE spillway)
