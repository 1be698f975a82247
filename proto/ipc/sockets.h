// The daemon's two Unix sockets: one for gRPC, and one for file descriptors.
#pragma once

#include <string>

#include "kernels/base/unique_fd.h"

namespace commd {

/// COMMD_SOCKET, or /run/commd/commd.sock.
std::string default_socket_path();

inline std::string fd_socket_path(const std::string& socket_path) { return socket_path + ".fds"; }

/// Throws unless `path` fits in a socket address.
void check_socket_path(const std::string& path);

// `type` is SOCK_STREAM for gRPC and SOCK_SEQPACKET for descriptors. Both sockets are non-blocking.
UniqueFd bind_to(const std::string& path, int type);
UniqueFd connect_to(const std::string& path, int type);

/// Tells one socket from any other that later gets its number. 0 if `fd` is not a socket.
ino_t socket_inode(int fd);

}  // namespace commd
