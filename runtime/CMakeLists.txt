spillway_add_layer(spillway_runtime spillway_transport nlohmann_json::nlohmann_json dlpack::dlpack
  date::date spdlog::spdlog SQLite::SQLite3 tomlplusplus::tomlplusplus ${CAF_CORE_LIBRARY}
  ${CSV_LIBRARY} ${CMAKE_DL_LIBS})
target_include_directories(spillway_runtime PUBLIC include)
target_link_libraries(spillway_runtime PRIVATE ZLIB::ZLIB)
# Among the other stages, g++ 12 finds a false use before initialization in the date library.
set_source_files_properties(stages/time_cell.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(pipeline/python_host.cpp PROPERTIES
  COMPILE_DEFINITIONS SPILLWAY_VERSION="${PROJECT_VERSION}")
