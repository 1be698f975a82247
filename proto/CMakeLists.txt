find_package(PkgConfig REQUIRED)
# gRPC's own CMake package fails on Debian unless every language's plugin is installed.
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET GLOBAL grpc++ protobuf)
find_program(PROTOC protoc REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

set(protos commd/v1/attach.proto commd/v1/buffer.proto commd/v1/buffer_service.proto
  commd/v1/nodes.proto commd/v1/record.proto)
list(TRANSFORM protos REPLACE "proto$" "pb.cc" OUTPUT_VARIABLE generated)
list(APPEND generated commd/v1/buffer_service.grpc.pb.cc)
list(TRANSFORM generated PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)
list(TRANSFORM generated REPLACE "\\.cc$" ".h" OUTPUT_VARIABLE generated_headers)
add_custom_command(
  OUTPUT ${generated} ${generated_headers}
  COMMAND ${PROTOC} -I. --cpp_out=${CMAKE_CURRENT_BINARY_DIR} --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
          --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS ${protos})

add_library(commd_proto STATIC
  ${generated}
  convert.cc
  ipc/child.cc
  ipc/fd_passing.cc
  ipc/layout.cc
  ipc/mailbox.cc
  ipc/presence.cc
  ipc/segments.cc
  ipc/shared_page.cc
  ipc/sockets.cc
  ipc/wakeup.cc
  platform/host_platform.cc
  platform/nccl.cc
  platform/platform.cc)
target_include_directories(commd_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(commd_proto PUBLIC commd_kernels PkgConfig::GRPC ${CMAKE_DL_LIBS})

if(COMMD_CUDA)
  target_sources(commd_proto PRIVATE platform/cuda_driver.cc platform/cuda_platform.cc)
endif()
commd_batch(commd_proto)
set_source_files_properties(${generated} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
