// A forked child inherits this library's descriptors but none of its threads.
#pragma once

namespace commd::client {

/// Makes children let go of the socket `fd`. Otherwise a child that outlived its parent would keep
/// the parent's lease alive, and peers would wait for a dead rank.
void close_in_children(int fd);

/// Differs between a process and its forked children.
unsigned fork_generation();

}  // namespace commd::client
