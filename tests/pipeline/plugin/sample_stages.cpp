#include "sample_stages.hpp"

SPILLWAY_PLUGIN(stages) {
  using namespace spillway::test;
  stages.add<trainer>("trainer");
  stages.add<batcher>("batcher");
  stages.add<computing_source>("computing_source");
  stages.add<source_and_step>("source_and_step");
  stages.add<missing_model>("missing_model");
}
