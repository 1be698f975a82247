# commctl and the tests link these objects, not libcommd: they use the protobuf messages too, and a
# process can register those only once.
add_library(commd_client OBJECT
  all_reduce.cc
  all_reduce_operands.cc
  arena.cc
  attachment.cc
  buffer.cc
  buffer_impl.cc
  capacity.cc
  change_request.cc
  commd.cc
  connection.cc
  fork_safety.cc
  host_launcher.cc
  keeper.cc
  lease.cc
  log.cc
  moe.cc
  moe_call.cc
  moe_operands.cc
  moe_tables.cc
  operands.cc
  rank.cc
  rank_changes.cc
  rank_members.cc
  rank_memory.cc
  reach.cc
  remodel.cc
  reset_news.cc
  roster_watch.cc
  router.cc
  settings.cc
  staging.cc
  turnstile.cc
  watchdog.cc)
target_include_directories(commd_client PUBLIC include)
target_link_libraries(commd_client PUBLIC commd_proto)
if(COMMD_CUDA)
  target_sources(commd_client PRIVATE cuda_launcher.cc)
endif()
commd_batch(commd_client)

add_library(commd SHARED)
add_library(commd::commd ALIAS commd)
target_link_libraries(commd PRIVATE commd_client)
target_link_options(commd PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
target_compile_features(commd INTERFACE cxx_std_20)
target_include_directories(commd INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/core/public>)

add_subdirectory(cli)
if(COMMD_PYTHON)
  add_subdirectory(python)
endif()
if(NOT SKBUILD)
  add_subdirectory(examples)
endif()
