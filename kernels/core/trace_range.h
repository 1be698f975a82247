#pragma once

#include "kernels/core/names.h"

#ifdef COMMD_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace commd {

/// An NVTX range in the domain "commd", for Nsight Systems. Without a profiler it costs a test.
class TraceRange {
 public:
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it views a literal
  explicit TraceRange(OpKind kind) : TraceRange(name_of(kind).data()) {}
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;

#ifdef COMMD_CUDA
  explicit TraceRange(const char* name) {
    nvtxEventAttributes_t attributes{.version = NVTX_VERSION,
                                     .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                     .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                     .message = {.ascii = name}};
    nvtxDomainRangePushEx(domain(), &attributes);
  }
  ~TraceRange() { nvtxDomainRangePop(domain()); }

 private:
  static nvtxDomainHandle_t domain() {
    static nvtxDomainHandle_t handle = nvtxDomainCreateA("commd");
    return handle;
  }
#else
  explicit TraceRange(const char* /*name*/) {}
#endif
};

}  // namespace commd
