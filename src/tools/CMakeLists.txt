add_library(gpuwire_tool_support STATIC common/pattern.cpp common/timing.cpp common/tool.cpp)
target_link_libraries(gpuwire_tool_support PUBLIC gpuwire gpuwire_core)

add_executable(gpuwire-pingpong
  pingpong/bench.cpp pingpong/main.cpp pingpong/methods.cpp pingpong/options.cpp
  pingpong/output.cpp)
target_link_libraries(gpuwire-pingpong PRIVATE gpuwire_tool_support)

add_executable(gpuwire-info info/check.cpp info/main.cpp info/survey.cpp)
target_link_libraries(gpuwire-info PRIVATE gpuwire_tool_support)
target_compile_definitions(gpuwire-info PRIVATE GPUWIRE_VERSION_TEXT="${PROJECT_VERSION}")
