#include "proto/platform/platform.h"

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

#ifdef COMMD_CUDA
#include "proto/platform/cuda_driver.h"
#endif

namespace commd {

int Platform::find_device(const std::string& uuid) const {
  std::string known;
  for (int index = 0; const v1::Device& device : devices()) {
    if (device.uuid() == uuid) return index;
    known += (index++ == 0 ? "" : ", ") + device.uuid();
  }
  fail(ErrorCode::kNotFound, "device {} is not among {}", quote(uuid), known);
}

Platform& platform_for(v1::Backend backend) {
  if (backend == v1::BACKEND_HOST) return host_platform();
#ifdef COMMD_CUDA
  return gpu::cuda_platform();
#else
  throw NoGpu("this commd was built without CUDA; install a toolkit and rebuild");
#endif
}

}  // namespace commd
