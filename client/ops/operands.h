// Checking the caller's tensors. Each throws kInvalidArgument.
#pragma once

#include <initializer_list>
#include <string_view>

#include "commd/commd.h"
#include "kernels/core/release.h"

namespace commd::client {

void require_device(std::string_view name, const Tensor& tensor, int device,
                    std::string_view whose = "the buffer");

/// Null if the tensor is empty. With no `dtypes`, any will do.
std::byte* checked_data(std::string_view name, const Tensor& tensor, int device,
                        std::initializer_list<DType> dtypes, std::int64_t rows,
                        std::int64_t columns, std::string_view whose = "the buffer");

/// -1 if that overflows.
std::int64_t bytes_of(const Tensor& tensor);

int checked_size(std::string_view name, std::int64_t size, std::int64_t low, std::int64_t high);

/// How far the operation's kernel may overlap those before and after it on the stream.
template <class Op, class Options>
void set_dependent_launch(Op& op, const Options& options) {
  op.programmatic_launch = options.pdl.value_or(true);
  op.earliest_release = options.pdl.has_value() ? Release::kAtStart : Release::kOncePeersRun;
  if (options.holds_next_kernel || !op.programmatic_launch) op.earliest_release = Release::kAtExit;
}

}  // namespace commd::client
