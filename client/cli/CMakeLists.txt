add_executable(commctl
  buffers.cc changes.cc descriptions.cc doctor.cc main.cc output.cc trial.cc trial_rank.cc watch.cc)
target_link_libraries(commctl PRIVATE commd_client CLI11::CLI11)
install(TARGETS commctl COMPONENT native)
