#pragma once

#include <string>
#include <vector>

#include "tools/common/timing.hpp"
#include "tools/pingpong/options.hpp"

namespace gw::tools {

struct Result {
  size_t size;
  Test test;
  std::string method;
  std::string path;  ///< For the limit, what was timed.
  size_t messages;   ///< In the time given, both ways together.
  Timing time;

  double gigabytes_per_second() const {
    return static_cast<double>(size * messages) / time.median / 1e3;
  }
};

/// Prints results as they come. With CSV and JSON, remarks go to stderr.
class Output {
 public:
  explicit Output(const Options& options) : options_{options} {}

  void remark(const std::string& text);
  /// The results of one method at one size, in the order of the tests.
  void add(const std::vector<Result>& row);
  const std::vector<Result>& results() const { return results_; }
  void finish(const std::vector<std::string>& summary);

 private:
  void add_to_table(const std::vector<Result>& row);

  const Options& options_;
  std::vector<std::string> remarks_;
  std::vector<Result> results_;
  bool has_header_ = false;
};

}  // namespace gw::tools
