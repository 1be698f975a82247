# A stand-in for the CUDA driver and runtime, and commd's own objects linked against it in place of
# the static runtime. With this folder on LD_LIBRARY_PATH, programs see eight GPUs.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/fake_gpus)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/fake_gpus)

add_library(fake_cuda SHARED driver.cc kernels.cc node.cc runtime.cc streams.cc)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)
target_include_directories(fake_cuda PRIVATE
  $<TARGET_PROPERTY:commd_kernels,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(fake_cuda PRIVATE CUDA::toolkit fmt::fmt Threads::Threads)
commd_batch(fake_cuda)

add_executable(fake_commd $<TARGET_OBJECTS:commd_main>)
target_link_libraries(fake_commd PRIVATE fake_cuda $<TARGET_PROPERTY:commd_main,LINK_LIBRARIES>)
add_executable(fake_commctl $<TARGET_OBJECTS:commctl>)
target_link_libraries(fake_commctl PRIVATE fake_cuda commd_client)
add_library(fake_libcommd SHARED)
target_link_libraries(fake_libcommd PRIVATE fake_cuda commd_client)
target_link_options(fake_libcommd PRIVATE LINKER:--exclude-libs,ALL)

get_target_property(soversion commd SOVERSION)
set_target_properties(fake_libcommd PROPERTIES SOVERSION ${soversion} OUTPUT_NAME commd)
set_target_properties(fake_commd PROPERTIES OUTPUT_NAME commd)
set_target_properties(fake_commctl PROPERTIES OUTPUT_NAME commctl)
foreach(target fake_commd fake_commctl fake_libcommd)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
  # It comes before the libraries that need it.
  target_link_options(${target} PRIVATE LINKER:--no-as-needed)
endforeach()
