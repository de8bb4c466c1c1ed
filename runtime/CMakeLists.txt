spillway_add_layer(spillway_runtime spillway_transport nlohmann_json::nlohmann_json dlpack::dlpack
  date::date spdlog::spdlog SQLite::SQLite3 tomlplusplus::tomlplusplus ${CAF_CORE_LIBRARY}
  ${CSV_LIBRARY} ${CMAKE_DL_LIBS})
target_include_directories(spillway_runtime PUBLIC include)
target_link_libraries(spillway_runtime PRIVATE ZLIB::ZLIB)
