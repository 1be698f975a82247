# Also a project of its own, against an installed commd:
#   cmake -S client/examples -B example -DCMAKE_PREFIX_PATH=PREFIX && cmake --build example
cmake_minimum_required(VERSION 3.25)
project(commd_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(commd 0.2 REQUIRED)
endif()

add_executable(all_reduce_example all_reduce.cc)
target_link_libraries(all_reduce_example PRIVATE commd::commd)
