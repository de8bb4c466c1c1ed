# Gives Spillway::spillway, the library, and Spillway::command, the `spillway` program.
include(CMakeFindDependencyMacro)
find_dependency(nlohmann_json)
include(${CMAKE_CURRENT_LIST_DIR}/SpillwayTargets.cmake)
