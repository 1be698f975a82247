find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

add_library(commd_test_support STATIC support/memory.cc support/reference.cc)
target_link_libraries(commd_test_support PUBLIC commd_kernels GTest::gmock_main)

add_executable(unit_tests
  unit/all_reduce_test.cc
  unit/fault_test.cc
  unit/fd_passing_test.cc
  unit/gate_test.cc
  unit/large_sum_test.cc
  unit/launch_choice_test.cc
  unit/layout_test.cc
  unit/linger_test.cc
  unit/mailbox_test.cc
  unit/message_cap_test.cc
  unit/moe_step.cc
  unit/moe_test.cc
  unit/moe_transport_test.cc
  unit/plan_test.cc
  unit/rig.cc
  unit/shared_page_test.cc)
target_link_libraries(unit_tests PRIVATE commd_test_support commd_daemon)

add_executable(integration_tests integration/ends_test.cc integration/registry_test.cc
  integration/replay_test.cc integration/call_sequencer_test.cc)
target_link_libraries(integration_tests PRIVATE commd_test_support commd_daemon commd_client rapidcheck)
target_compile_definitions(integration_tests PRIVATE COMMD_DAEMON="$<TARGET_FILE:commd_main>"
  COMMD_HOST_NCCL="$<TARGET_FILE:host_nccl>")
add_dependencies(integration_tests commd_main host_nccl)

add_library(host_nccl MODULE support/host_nccl.cc)
target_link_libraries(host_nccl PRIVATE commd_kernels ${CMAKE_DL_LIBS})

if(COMMD_CUDA)
  add_library(broken_driver MODULE support/broken_driver.cc)
  target_link_libraries(broken_driver PRIVATE commd_proto CUDA::toolkit)
  add_subdirectory(fake_gpus)
  add_subdirectory(simt)
  target_link_libraries(unit_tests PRIVATE simt)
  add_executable(one_rank_bench bench/one_rank.cu)
  target_link_libraries(one_rank_bench PRIVATE commd_kernels)
  add_library(gpu_fault MODULE support/gpu_fault.cc)
  target_link_libraries(gpu_fault PRIVATE CUDA::toolkit ${CMAKE_DL_LIBS} Threads::Threads)
endif()

# Compiled so that they keep up with the code. tests/fuzz/run links them with libFuzzer.
add_library(fuzz_targets OBJECT fuzz/post.cc fuzz/transfer.cc)
target_link_libraries(fuzz_targets PRIVATE commd_kernels)

commd_batch(unit_tests integration_tests)

include(GoogleTest)
foreach(tests unit_tests integration_tests)
  gtest_discover_tests(${tests} NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
endforeach()
