# The MoE kernels' own source, compiled for the CPU. It is a library of its own because it gives some
# of commd's inline functions other bodies.
find_package(Boost REQUIRED CONFIG COMPONENTS context)

add_library(simt SHARED block.cc moe.cc)
target_include_directories(simt BEFORE PRIVATE shadow)
target_link_libraries(simt PRIVATE commd_kernels Boost::context CUDA::toolkit)
target_link_options(simt PRIVATE LINKER:--exclude-libs,ALL)
# Sanitizers cannot follow its fibers.
target_compile_options(simt PRIVATE -O1 -fno-sanitize=all -fno-strict-aliasing -ffp-contract=off
  -Wno-sign-compare -Wno-unknown-pragmas)
