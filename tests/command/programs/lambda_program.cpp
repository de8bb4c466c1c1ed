// A user's program: its lambda runs on the last of two nodes.
#include <cstdio>
#include <spillway/spillway.hpp>

int main(int argc, char** argv) {
  std::printf("before the run\n");
  int factor = 3;
  spillway::pipeline p;
  const auto source = p.add("source", "arrivals").with({{"count", 4}});
  const auto scale =
      p.add("scale",
            [factor](spillway::task t, spillway::context& ctx) {
              return t.set_field("scaled", t.index() * factor).set_field("node", ctx.node());
            })
          .from(source)
          .nodes({1});
  p.add("results", "jsonl").from(scale).with({{"path", "results.jsonl"}});
  return spillway::main(p, argc, argv);
}
