// Sizes and settings: any text gives a value that reads back, or an error with the name in it.
#include "base/settings.hpp"
#include "fuzz/fuzz.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace gw;
  using fuzz::require;
  configure_log(LogLevel::off, 0);
  FuzzedDataProvider input{data, size};
  const std::vector<Setting>& table = setting_table();
  Environment environment;
  while (input.remaining_bytes() > 0) {
    std::string name{table[input.ConsumeIntegralInRange<size_t>(0, table.size() - 1)].name};
    if (input.ConsumeIntegral<uint8_t>() == 255) name.back() = input.ConsumeIntegral<char>();
    const std::string& value = environment[name] = input.ConsumeRandomLengthString(40);
    if (const auto bytes = parse_size(value))
      require(parse_size(cat(*bytes)) == bytes, "a size reads back");
  }
  Settings settings;
  if (const auto error = error_of([&] { settings = parse_settings(environment); })) {
    require(error->code() == GPUWIRE_ERR_SETTING &&
                std::string_view{error->what()}.starts_with("GPUWIRE_"),
            "an error names a setting");
    return 0;
  }
  Environment shown;
  for (const Setting& row : table) shown[std::string{row.name}] = row.show(settings);
  const Settings again = parse_settings(shown);
  for (const Setting& row : table)
    require(row.show(again) == row.show(settings), "settings read back");
  return 0;
}
