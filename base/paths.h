#pragma once

#include <string>

namespace afdlink {

inline constexpr const char* kDefaultScheduler = "127.0.0.1:7447";
inline constexpr const char* kSystemConfig = "/etc/afdlink/afdlink.toml";

// /run/afdlink for root; for other users $XDG_RUNTIME_DIR/afdlink, or else /tmp/afdlink-UID.
std::string default_runtime_dir();

// Creates the directory if need be. Refuses one in which another user could plant a socket.
void prepare_runtime_dir(const std::string& path);

// Where a server with this runtime directory listens: $AFDLINK_SOCKET, or else server.sock in it.
std::string default_server_socket(const std::string& runtime_dir);

// Whether the user has a server beside the system's, as `afdlink up` starts one.
bool has_own_server();

// Where a rank looks for its server: $AFDLINK_SOCKET, or else the user's own server, or else the system's.
std::string default_rank_socket();

}  // namespace afdlink
