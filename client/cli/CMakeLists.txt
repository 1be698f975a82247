add_executable(commctl
  activity.cc bench.cc buffers.cc changes.cc descriptions.cc doctor.cc health.cc main.cc output.cc
  screen.cc top.cc trace.cc self_test.cc self_test_rank.cc watch.cc)
target_link_libraries(commctl PRIVATE commd_client CLI11::CLI11)
commd_batch(commctl)
# With this macro, protobuf's headers lay out maps differently from its library.
set_source_files_properties(output.cc top.cc trace.cc PROPERTIES COMPILE_OPTIONS -U__SANITIZE_THREAD__)
