// Times fanfold through its C++ and C interfaces, with all ranks on one GPU, and tries other
// tunings.
//
// Each line of standard input is one case, as name=value words; Settings lists the names.
//   echo "calls=dispatch,combine hidden=2048 experts=128 sms=2" | fanfold_sweep
#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <map>
#include <sstream>

#include "host/tuning.hpp"
#include "workload.hpp"

namespace fanfold::benchmarks {
namespace {

class Settings {
 public:
  explicit Settings(const std::string& line) {
    std::istringstream words(line);
    for (std::string name, value; std::getline(words >> std::ws, name, '=') && words >> value;) {
      words_.at(name) = value;
    }
  }

  [[nodiscard]] const std::string& text(const std::string& name) const { return words_.at(name); }
  [[nodiscard]] int number(const std::string& name) const { return std::stoi(text(name)); }

  [[nodiscard]] Shape shape() const {
    std::vector<float> shares;
    std::istringstream list(text("shares"));
    for (std::string share; std::getline(list, share, ',');) shares.push_back(std::stof(share));
    return {number("ranks"),
            number("tokens"),
            number("hidden"),
            number("experts"),
            number("topk"),
            dtype_from_name(text("dtype")),
            shares};
  }

  void retune(Tuning& tuning) const {
    const auto replace = [&](const std::string& name, auto& value) {
      if (!text(name).empty()) value = number(name);
    };
    replace("warps", tuning.warps);
    replace("slack", tuning.cutting.slack);
    replace("least_slots", tuning.cutting.least_slots);
    replace("most_slots", tuning.cutting.most_slots);
    replace("item_bytes", tuning.cutting.item_bytes);
    replace("part_split", tuning.cutting.part_split);
    replace("item_bytes", tuning.cutting.lent_item_bytes);
    tuning.cutting.workers = tuning.warps * number("sms");
  }

 private:
  std::map<std::string, std::string> words_{{"calls", "plan,dispatch,combine"},
                                            {"ranks", "8"},
                                            {"tokens", "4096"},
                                            {"hidden", "7168"},
                                            {"experts", "64"},
                                            {"topk", "8"},
                                            {"dtype", "bfloat16"},
                                            {"sms", "2"},
                                            {"bulk", "1"},
                                            {"registered", "0"},
                                            {"trials", "5"},
                                            {"graph", "1"},
                                            {"shares", ""},
                                            {"warps", ""},
                                            {"slack", ""},
                                            {"least_slots", ""},
                                            {"most_slots", ""},
                                            {"item_bytes", ""},
                                            {"part_split", ""},
                                            {"layout", "expert"},
                                            {"window_mib", "64"}};
};

void run_case(const Settings& settings, Workload& workload) {
  const Overrides overrides{
      .calls_made = 0,
      .retune = [&](auto /*operation*/, Tuning& tuning) { settings.retune(tuning); },
      .make_backend = nullptr};
  Session session(workload,
                  {.gpu = 0,
                   .sms = settings.number("sms"),
                   .timeout = std::chrono::seconds(2),
                   .window_bytes = std::int64_t{settings.number("window_mib")} << 20,
                   .bulk_copies = settings.number("bulk") != 0,
                   .overrides = &overrides},
                  settings.text("layout") == "token" ? Layout::kByToken : Layout::kByExpert,
                  settings.number("registered") != 0);
  session.verify();
  std::istringstream calls(settings.text("calls"));
  for (std::string call; std::getline(calls, call, ',');) {
    std::cout << " | " << call << ' '
              << session.microseconds(call, settings.number("trials"),
                                      settings.number("graph") != 0)
              << " us";
  }
}

int run_cases() {
  int failures = 0;
  std::unique_ptr<Workload> workload;
  std::cout << std::fixed << std::setprecision(1);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << line;
    try {
      const Settings settings(line);
      if (!workload || workload->shape() != settings.shape()) {
        workload.reset();
        workload = std::make_unique<Workload>(settings.shape());
      }
      run_case(settings, *workload);
    } catch (const std::exception& error) {
      std::cout << " | failed: " << error.what();
      ++failures;
    }
    std::cout << '\n' << std::flush;
  }
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace fanfold::benchmarks

int main() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread, and CUDA has not started
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  return fanfold::benchmarks::run_cases();
}
