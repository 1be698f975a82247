find_package(spdlog REQUIRED)
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)
find_package(tomlplusplus REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-pull)

add_library(commd_daemon STATIC
  auth/access.cc
  auth/tokens.cc
  buffer/buffer_events.cc
  buffer/change.cc
  buffer/data_path.cc
  buffer/growth_log.cc
  buffer/managed_buffer.cc
  buffer/placement.cc
  buffer/reconfiguration.cc
  buffer/records.cc
  buffer/two_phase_commit.cc
  buffer/worker_request.cc
  config/config.cc
  config/config_table.cc
  executor/device_lock.cc
  executor/executor.cc
  executor/host_runner.cc
  executor/persistent/persistent_kernel.cc
  executor/persistent/post_template.cc
  executor/served_buffer.cc
  executor/task_queue.cc
  group/progress.cc
  group/timings.cc
  group/worker_group.cc
  memory/allowance.cc
  memory/multicast.cc
  memory/peer_access.cc
  memory/quota_tracker.cc
  memory/storage.cc
  registry/admission.cc
  registry/buffer_table.cc
  registry/config_check.cc
  registry/config_sync.cc
  registry/newcomers.cc
  registry/recovery.cc
  registry/registry.cc
  relay/coordinator.cc
  relay/ends.cc
  relay/join_token.cc
  relay/lanes.cc
  relay/message_stream.cc
  relay/network.cc
  relay/node_link.cc
  relay/node_reports.cc
  relay/ports.cc
  relay/queue.cc
  relay/relay_all_reduce.cc
  relay/relay_manager.cc
  relay/relay_moe.cc
  relay/relayed_buffer.cc
  relay/round.cc
  server/backend_choice.cc
  server/calls.cc
  server/connections.cc
  server/leases.cc
  server/listener.cc
  server/log_sink.cc
  server/logging.cc
  server/main_loop.cc
  server/message_cap.cc
  server/metrics.cc
  server/notify.cc
  server/service.cc
  spec/launch_choice.cc
  spec/requests.cc
  spec/sizing.cc)
target_link_libraries(commd_daemon PUBLIC commd_proto spdlog::spdlog
  PRIVATE tomlplusplus::tomlplusplus PkgConfig::PROMETHEUS)
if(COMMD_CUDA)
  target_sources(commd_daemon PRIVATE executor/cuda_runner.cc executor/persistent/cuda.cu
    memory/peer_probe.cc)
endif()

commd_batch(commd_daemon)

add_executable(commd_main main.cc server/server.cc)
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
