# The libFuzzer targets, which scripts/fuzz runs.
add_custom_target(fuzzers)
foreach(name settings datatype wire)
  add_executable(${name}_fuzz EXCLUDE_FROM_ALL ${name}_fuzz.cpp)
  target_include_directories(${name}_fuzz PRIVATE ..)
  target_link_libraries(${name}_fuzz PRIVATE gpuwire_core)
  target_link_options(${name}_fuzz PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name}_fuzz)
endforeach()
