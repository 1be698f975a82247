find_package(GTest REQUIRED)

add_library(commd_test_support STATIC support/memory.cc support/reference.cc)
target_link_libraries(commd_test_support PUBLIC commd_kernels GTest::gmock_main)

add_executable(unit_tests
  unit/all_reduce_test.cc
  unit/fault_test.cc
  unit/launch_choice_test.cc
  unit/mailbox_test.cc
  unit/plan_test.cc
  unit/rig.cc)
target_link_libraries(unit_tests PRIVATE commd_test_support commd_daemon)

include(GoogleTest)
gtest_discover_tests(unit_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
