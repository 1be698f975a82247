find_package(spdlog REQUIRED)
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)

add_library(commd_daemon STATIC
  executor.cc
  host_runner.cc
  launch_choice.cc
  listener.cc
  registry.cc
  registry_join.cc
  requests.cc
  served_buffer.cc
  service.cc
  session.cc
  storage.cc
  task_queue.cc
  tokens.cc)
target_link_libraries(commd_daemon PUBLIC commd_proto spdlog::spdlog)
if(COMMD_CUDA)
  target_sources(commd_daemon PRIVATE cuda_runner.cc)
endif()

add_executable(commd_main main.cc)
set_target_properties(commd_main PROPERTIES OUTPUT_NAME commd)
target_link_libraries(commd_main PRIVATE commd_daemon ${GRPC_REFLECTION} CLI11::CLI11)
install(TARGETS commd_main COMPONENT native)
