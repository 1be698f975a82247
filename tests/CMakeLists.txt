find_package(GTest REQUIRED)

add_library(commd_test_support STATIC support/memory.cc support/reference.cc)
target_link_libraries(commd_test_support PUBLIC commd_kernels GTest::gmock_main)

add_executable(unit_tests
  unit/all_reduce_test.cc
  unit/fault_test.cc
  unit/rig.cc)
target_link_libraries(unit_tests PRIVATE commd_test_support)
