# The cart-pole and its policy, which know nothing of Spillway.
add_library(rollouts_core STATIC policy.cpp)
target_compile_features(rollouts_core PUBLIC cxx_std_20)

add_executable(rollouts main.cpp)
target_link_libraries(rollouts PRIVATE rollouts_core Spillway::spillway)
