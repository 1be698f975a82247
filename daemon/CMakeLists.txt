find_package(spdlog REQUIRED)
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)
find_package(tomlplusplus REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-pull)

add_library(commd_daemon STATIC
  access.cc
  allowance.cc
  backend_choice.cc
  calls.cc
  change.cc
  config.cc
  config_check.cc
  config_table.cc
  connections.cc
  entry.cc
  executor.cc
  feed.cc
  growth_log.cc
  host_runner.cc
  housekeeper.cc
  launch_choice.cc
  leases.cc
  ledger.cc
  linger/lingering.cc
  linger/terms.cc
  listener.cc
  log_sink.cc
  logging.cc
  message_cap.cc
  metrics.cc
  multicast.cc
  negotiation.cc
  notify.cc
  progress.cc
  records.cc
  registry.cc
  registry_change.cc
  registry_config.cc
  registry_gather.cc
  registry_join.cc
  registry_members.cc
  registry_recover.cc
  registry_relay.cc
  registry_report.cc
  registry_upkeep.cc
  requests.cc
  served_buffer.cc
  service.cc
  session.cc
  sizing.cc
  span/ends.cc
  span/fabric.cc
  span/join_token.cc
  span/lanes.cc
  span/launch_order.cc
  span/network.cc
  span/ports.cc
  span/queue.cc
  span/relay_all_reduce.cc
  span/relay_moe.cc
  span/round.cc
  span/span.cc
  span/witness.cc
  storage.cc
  task_queue.cc
  tokens.cc)
target_link_libraries(commd_daemon PUBLIC commd_proto spdlog::spdlog
  PRIVATE tomlplusplus::tomlplusplus PkgConfig::PROMETHEUS)
if(COMMD_CUDA)
  target_sources(commd_daemon PRIVATE cuda_runner.cc linger/cuda.cu)
endif()

commd_batch(commd_daemon)

add_executable(commd_main main.cc server.cc)
set_target_properties(commd_main PROPERTIES OUTPUT_NAME commd)
target_link_libraries(commd_main PRIVATE commd_daemon ${GRPC_REFLECTION} CLI11::CLI11)

# gRPC serves health checks without their descriptors, which clients that use reflection need.
set(health grpc/health/v1/health)
find_path(GRPC_PROTOS ${health}.proto PATHS /usr/share/grpc-proto)
if(GRPC_PROTOS)
  add_custom_command(OUTPUT ${health}.pb.cc ${health}.pb.h
    COMMAND ${PROTOC} -I${GRPC_PROTOS} --cpp_out=. ${health}.proto)
  target_sources(commd_main PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${health}.pb.cc)
  target_include_directories(commd_main SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endif()
