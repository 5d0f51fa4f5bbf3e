#include "tools/pingpong/output.hpp"

#include <algorithm>
#include <cstdio>
#include <utility>

namespace gw::tools {

void Output::remark(const std::string& text) {
  remarks_.push_back(text);
  std::fprintf(options_.format == Format::table ? stdout : stderr, "# %s\n", text.c_str());
}

void Output::add(const std::vector<Result>& row) {
  if (options_.format == Format::table) add_to_table(row);
  if (options_.format == Format::csv) {
    if (results_.empty())
      std::puts("bytes,test,method,path,messages,median_us,p10_us,p90_us,gb_per_s");
    for (const Result& r : row) {
      std::printf("%zu,%s,%s,%s,%zu,%.3f,%.3f,%.3f,%.6g\n", r.size,
                  kTestNames[static_cast<size_t>(r.test)].data(), r.method.c_str(), r.path.c_str(),
                  r.messages, r.time.median, r.time.p10, r.time.p90, r.gigabytes_per_second());
    }
  }
  std::fflush(stdout);
  results_.insert(results_.end(), row.begin(), row.end());
}

void Output::add_to_table(const std::vector<Result>& row) {
  if (std::ranges::count(options_.tests, row[0].test) == 0) return;  // A limit has only a latency.
  if (!std::exchange(has_header_, true)) {
    std::printf("%10s  %-8s %-14s", "size", "method", "path");
    for (const Test test : options_.tests) {
      const char* unit = test == Test::latency ? " us" : " GB/s";
      std::printf(" %15s %7s", cat(kTestNames[static_cast<size_t>(test)], unit).c_str(), "spread");
    }
    std::puts("");
  }
  std::printf("%10s  %-8s %-14s", size_text(row[0].size).c_str(), row[0].method.c_str(),
              row[0].path.c_str());
  auto next = row.begin();
  for (const Test test : options_.tests) {
    if (next == row.end() || next->test != test) {
      std::printf(" %15s %7s", "-", "");
      continue;
    }
    const Timing& time = next->time;
    std::printf(" %15.*f %6.0f%%", test == Test::latency ? 2 : 3,
                test == Test::latency ? time.median : next->gigabytes_per_second(),
                100 * (time.p90 - time.p10) / time.median);
    ++next;
  }
  std::puts("");
}

void Output::finish(const std::vector<std::string>& summary) {
  if (options_.format == Format::table) std::puts("# every figure's data was checked");
  for (const std::string& line : summary) remark(line);
  if (options_.format != Format::json) return;
  std::printf("{\"remarks\": [");
  for (const std::string& remark : remarks_) {
    std::printf("%s%s", &remark == remarks_.data() ? "" : ", ", json_string(remark).c_str());
  }
  std::printf("],\n \"results\": [");
  for (const Result& r : results_) {
    std::printf(
        "%s\n  {\"bytes\": %zu, \"test\": \"%s\", \"method\": \"%s\", \"path\": \"%s\", "
        "\"messages\": %zu, \"median_us\": %.3f, \"p10_us\": %.3f, \"p90_us\": %.3f, "
        "\"gb_per_s\": %.6g}",
        &r == results_.data() ? "" : ",", r.size, kTestNames[static_cast<size_t>(r.test)].data(),
        r.method.c_str(), r.path.c_str(), r.messages, r.time.median, r.time.p10, r.time.p90,
        r.gigabytes_per_second());
  }
  std::puts("]}");
}

}  // namespace gw::tools
