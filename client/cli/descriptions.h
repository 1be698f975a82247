// The daemon's replies as people read them.
#pragma once

#include <string>

#include "client/cli/output.h"
#include "commd/v1/buffer.pb.h"

namespace commd::cli {

std::string describe_memory(const v1::MemoryUse& memory);
std::string describe_use(const v1::DeviceUse& use);
/// "ranks 1, 3" for those of which `test` holds, or nothing.
std::string name_ranks_where(const v1::Buffer& buffer, bool (v1::Rank::*test)() const);
/// Its alias, or else its name.
const std::string& short_name_of(const v1::Buffer& buffer);
std::string state_of(const v1::Buffer& buffer);
/// "7/8"
std::string attached_of(const v1::Buffer& buffer);

/// "ranks 0, 2 (version 3)"
std::string members_of(const v1::Buffer& buffer);

/// `row`, after the namespace if that is wanted.
Row with_namespace(bool wanted, const std::string& name_space, Row row);
Row buffer_header(bool all_namespaces);
Row buffer_row(const v1::Buffer& buffer, bool all_namespaces, bool removed = false);

void print_ranks(const google::protobuf::RepeatedPtrField<v1::Rank>& ranks);
void print_buffer(const v1::Buffer& buffer);
void print_dump(const v1::Dump& dump);

}  // namespace commd::cli
