# commctl and the tests link these objects, not libcommd: they use the protobuf messages too, and a
# process can register those only once.
add_library(commd_client OBJECT
  api/all_reduce.cc
  api/buffer.cc
  api/buffer_impl.cc
  api/commd.cc
  api/moe.cc
  api/rank.cc
  api/router.cc
  control/attachment.cc
  control/buffer_control.cc
  control/connection.cc
  control/control_thread.cc
  control/lease.cc
  control/mask_watch.cc
  control/reset_news.cc
  control/wait_for_daemon.cc
  control/watchdog.cc
  launch/host_launcher.cc
  launch/moe_call.cc
  launch/staging.cc
  memory/arena.cc
  memory/call_sequencer.cc
  memory/capacity.cc
  memory/pending_remap.cc
  memory/rank_memory.cc
  ops/all_reduce_operands.cc
  ops/moe_operands.cc
  ops/moe_tables.cc
  ops/operands.cc
  process/fork_safety.cc
  process/log.cc
  process/settings.cc)
target_include_directories(commd_client PUBLIC include)
target_link_libraries(commd_client PUBLIC commd_proto)
if(COMMD_CUDA)
  target_sources(commd_client PRIVATE handoff/handoff.cc handoff/handoff_kernels.cu
    launch/cuda_launcher.cc)
  set_source_files_properties(handoff/handoff_kernels.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
commd_batch(commd_client)

add_library(commd SHARED)
add_library(commd::commd ALIAS commd)
target_link_libraries(commd PRIVATE commd_client)
target_link_options(commd PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
target_compile_features(commd INTERFACE cxx_std_20)
target_include_directories(commd INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/base/public>)

add_subdirectory(cli)
if(COMMD_PYTHON)
  add_subdirectory(python)
endif()
if(NOT SKBUILD)
  add_subdirectory(examples)
endif()
