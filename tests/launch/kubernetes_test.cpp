#include <fmt/format.h>

#include <csignal>
#include <list>
#include <regex>

#include "tests/launch/cluster_fixture.hpp"

// The API server and the Job controller are real. The test plays the kubelet.
namespace spillway::test {
namespace {

constexpr const char* index_annotation = "batch.kubernetes.io/job-completion-index";

class on_kubernetes : public cluster_fixture {
 protected:
  void SetUp() override {
    start_cluster("kubernetes", {"etcd", "kube-apiserver", "kube-controller-manager", "kubectl"});
  }

  [[nodiscard]] json get(const words& what) const {
    return json::parse(run_on_head(words{"kubectl", "get", "--output=json"} + what).out);
  }

  [[nodiscard]] std::string value_of(const json& variable, const json& pod) const {
    const json& from = variable.at("valueFrom");
    if (from.contains("fieldRef")) {
      EXPECT_THAT(from.at("fieldRef").at("fieldPath").get<std::string>(),
                  testing::HasSubstr(index_annotation));
      return pod.at("metadata").at("annotations").at(index_annotation);
    }
    const json& secret = from.at("secretKeyRef");
    return run_on_head({"kubectl", "get", "secret", secret.at("name"),
                        fmt::format("--template={{{{.data.{} | base64decode}}}}",
                                    secret.at("key").get<std::string>())})
        .out;
  }

  [[nodiscard]] std::filesystem::path folder_for(const json& volume,
                                                 const std::string& host) const {
    const std::filesystem::path made = folder.path() /
                                       (volume.contains("persistentVolumeClaim") ? "claim" : host) /
                                       volume.at("name").get<std::string>();
    create_directories(made);
    if (volume.contains("configMap")) {
      const json data = get({"configmap", volume.at("configMap").at("name")}).at("data");
      for (const json& item : volume.at("configMap").at("items")) {
        folder.write(made / item.at("path").get<std::string>(),
                     data.at(item.at("key")).get<std::string>());
      }
    }
    return made;
  }

  [[nodiscard]] words words_of(const json& pod, const std::string& host) const {
    const json& container = pod.at("spec").at("containers").at(0);
    words all{source_dir() / "tests/launch/pod.sh", host};
    for (const json& mount : container.at("volumeMounts")) {
      for (const json& volume : pod.at("spec").at("volumes")) {
        if (volume.at("name") == mount.at("name")) {
          all = all + words{folder_for(volume, host), mount.at("mountPath")};
        }
      }
    }
    all = all + words{"--", "env"};
    for (const json& variable : container.at("env")) {
      all.push_back(variable.at("name").get<std::string>() + '=' + value_of(variable, pod));
    }
    for (const json& word : container.at("command")) {
      all.push_back(std::regex_replace(word.get<std::string>(), std::regex(R"(\$\$)"), "$$"));
    }
    return all;
  }
};

TEST_F(on_kubernetes, the_pods_commands_complete_a_ledger) {
  write_ledger();
  const std::string name = "it's: \"my\" données $(HOME) #1";
  running_command launcher(on_head({spillway_program(), "launch", file, "--via=kubernetes",
                                    "--nodes=3", "--cores=1", "--out", name}));
  json pods;
  ASSERT_TRUE(eventually([&] { return (pods = get({"pods"}).at("items")).size() == 3; }))
      << launcher.err();
  std::list<running_command> containers;
  for (const json& pod : pods) {
    containers.emplace_back(on_head(words_of(pod, fmt::format("n{}", containers.size() + 1))));
  }
  for (running_command& container : containers) {
    const command_result result = container.wait();
    ASSERT_EQ(result.status, 0) << result;
  }
  for (const json& pod : pods) {
    const command_result patched =
        run_on_head({"kubectl", "patch", "pod", pod.at("metadata").at("name"),
                     "--subresource=status", R"(--patch={"status": {"phase": "Succeeded"}})"});
    ASSERT_EQ(patched.status, 0) << patched;
  }
  out = folder.path() / "claim/runs" / name;
  expect_ledger_from_three_nodes(launcher.wait());
  EXPECT_THAT(get({"job,secret"}).at("items"), testing::IsEmpty());
}

TEST_F(on_kubernetes, each_kind_of_gpu_is_accepted_and_a_job_ends_with_its_launcher) {
  write_ledger();
  const words launch{spillway_program(), "launch", file, "--via=kubernetes", "--nodes=2"};
  for (const auto& [kind, resource] : {std::pair{"whole", "nvidia.com/gpu"},
                                       {"shared", "nvidia.com/gpu.shared"},
                                       {"mig-1g.10gb", "nvidia.com/mig-1g.10gb"}}) {
    const command_result manifests =
        run_on_head(launch + words{"--dry-run", "--gpus=2", "--gpu-kind", kind});
    const command_result applied =
        run_on_head({"kubectl", "apply", "--dry-run=server", "--output=json", "--filename",
                     folder.write("job.yaml", manifests.out)});
    ASSERT_EQ(applied.status, 0) << applied;
    const json job = json::parse(applied.out).at("items").back();
    EXPECT_EQ(
        job.at(json::json_pointer("/spec/template/spec/containers/0/resources/limits") / resource),
        "2");
  }
  for (const int signal : {SIGINT, SIGKILL}) {
    running_command launcher(on_head(launch));
    ASSERT_TRUE(eventually([&] { return launcher.err().find("started job") != std::string::npos; }))
        << launcher.err();
    ASSERT_EQ(get({"job"}).at("items").size(), 1);
    kill(launcher.pid(), signal);
    EXPECT_TRUE(eventually([&] { return get({"job,secret"}).at("items").empty(); })) << signal;
  }
}

}  // namespace
}  // namespace spillway::test
