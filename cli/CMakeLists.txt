spillway_add_layer(spillway_cli spillway_deploy CLI11::CLI11)

add_executable(spillway_command main.cpp)
add_executable(Spillway::command ALIAS spillway_command)
set_target_properties(spillway_command PROPERTIES OUTPUT_NAME spillway)
target_include_directories(spillway_command PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(spillway_command PRIVATE spillway)
