add_library(commd_kernels STATIC
  all_reduce/host.cc
  all_reduce/host_rows.cc
  all_reduce/op.cc
  all_reduce/operands.cc
  all_reduce/plan.cc
  base/text.cc
  core/fault_report.cc
  core/host_collective.cc
  core/host_wait.cc
  core/names.cc
  moe/host.cc
  moe/host_combine.cc
  moe/host_dispatch.cc
  moe/host_lending.cc
  moe/host_records.cc
  moe/op.cc
  moe/operands.cc
  moe/plan.cc
  quant/host.cc
  relay/host.cc
  relay/moe_room.cc
  router/host.cc
  router/op.cc)
target_include_directories(commd_kernels PUBLIC ${PROJECT_SOURCE_DIR} base/public)
target_link_libraries(commd_kernels PUBLIC fmt::fmt Threads::Threads)
# No fused multiply-add, so that every vector width gives the same bits.
set_source_files_properties(all_reduce/host_rows.cc moe/host_records.cc quant/host.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-trapping-math")

if(COMMD_CUDA)
  target_sources(commd_kernels PRIVATE core/cuda_launch.cu all_reduce/cuda.cu
    all_reduce/cuda_exchange.cu all_reduce/cuda_fused.cu all_reduce/cuda_in_place.cu moe/cuda.cu
    relay/cuda.cu router/cuda.cu)
  target_compile_definitions(commd_kernels PUBLIC COMMD_CUDA)
  # The static runtime opens the driver when first used, so binaries start without one.
  target_link_libraries(commd_kernels PUBLIC CUDA::cudart_static)
endif()
