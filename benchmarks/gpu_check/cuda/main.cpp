#include "benchmarks/gpu_check/checks.hpp"

using namespace spillway::gpu_check;

int main(int argc, char** argv) {
  check_bodies bodies = partition_checks();
  bodies.merge(speed_checks());
  bodies.merge(process_checks());
  return run_inside(bodies, {argv, argv + argc});
}
