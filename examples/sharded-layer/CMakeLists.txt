add_executable(sharded-layer main.cpp)
target_link_libraries(sharded-layer PRIVATE Spillway::spillway)
