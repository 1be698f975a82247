// The daemon's two Unix sockets. gRPC cannot carry file descriptors, so a worker sends the token
// from its Grant to the second socket and gets them in reply.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "proto/ipc/unique_fd.h"

namespace commd {

inline constexpr std::size_t kTokenBytes = 16;

/// COMMD_SOCKET, or /run/commd/commd.sock.
std::string default_socket_path();

inline std::string fd_socket_path(const std::string& socket_path) { return socket_path + ".fds"; }

/// Throws unless `path` fits in a socket address.
void check_socket_path(const std::string& path);

// `type` is SOCK_STREAM for gRPC and SOCK_SEQPACKET for descriptors. Both sockets are non-blocking.
UniqueFd listen_on(const std::string& path, int type);
UniqueFd connect_to(const std::string& path, int type);

/// The daemon's reply. No descriptors means that the token is not valid. Never blocks.
void send_fds(int socket, std::span<const int> fds);

std::vector<UniqueFd> redeem_token(const std::string& socket_path, const std::string& token);

}  // namespace commd
