// The daemon's replies as people read them.
#pragma once

#include <string>

#include "client/cli/output.h"
#include "commd/v1/buffer.pb.h"

namespace commd::cli {

std::string describe_memory(const v1::MemoryUse& memory);

Row buffer_header();
Row buffer_row(const v1::Buffer& buffer);

void print_ranks(const google::protobuf::RepeatedPtrField<v1::Rank>& ranks);
void print_buffer(const v1::Buffer& buffer);
void print_dump(const v1::Dump& dump);

}  // namespace commd::cli
