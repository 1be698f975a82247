#include "daemon/config/config.h"

#include <grp.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <limits>
#include <sstream>

#include "daemon/config/config_table.h"
#include "daemon/spec/requests.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "proto/convert.h"
#include "proto/ipc/sockets.h"

namespace commd::daemon {
namespace {

using Value = const ConfigValue&;

constexpr std::int64_t kMany = 1'000'000;

uid_t id_of(Value value) { return value.integer(0, std::numeric_limits<uid_t>::max() - 1); }

/// Text, since 660 would read as a decimal number.
mode_t mode_of(Value value) {
  constexpr mode_t kAll = 0777;
  const std::string text = value.node().is_string() ? value.text() : "";
  mode_t mode = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), mode, 8);
  if (error != std::errc() || end != text.data() + text.size() || mode > kAll) {
    fail_invalid("it must be octal digits in quotes, such as \"0660\"");
  }
  return mode;
}

gid_t group_of(Value value) {
  if (!value.node().is_string()) return id_of(value);
  const group* found = getgrnam(value.text().c_str());  // NOLINT(concurrency-mt-unsafe): at start
  if (found == nullptr) fail_invalid("there is no group {}", quote(value.text()));
  return found->gr_gid;
}

constexpr std::int64_t kMostLingerUs = 2000;

std::chrono::milliseconds seconds_of(Value value, double least = 0) {
  constexpr double kDaySeconds = 86400;
  const std::chrono::duration<double> seconds(value.number(least, kDaySeconds));
  return std::chrono::round<std::chrono::milliseconds>(seconds);
}

std::vector<std::string> texts_of(Value value) {
  std::vector<std::string> texts;
  for (Value item : value.list()) texts.push_back(item.text());
  return texts;
}

void read_limits(Value table, Limits& limits) {
  read_table(
      table, "limits",
      {{"buffers", [&](Value v) { limits.buffers = v.integer(1, kMany); }},
       {"connections_per_uid", [&](Value v) { limits.connections_per_uid = v.integer(1, kMany); }},
       {"bytes_per_device", [&](Value v) { limits.bytes_per_device = v.bytes(); }},
       {"bytes_per_uid", [&](Value v) { limits.bytes_per_uid = v.bytes(); }}});
}

void read_user(Value table, Config& config) {
  uid_t uid = 0;
  UserRule rule;
  read_table(table, "user",
             {{"uid", [&](Value v) { uid = id_of(v); }, true},
              {"devices", [&](Value v) { rule.devices = texts_of(v); }},
              {"max_bytes", [&](Value v) { rule.max_bytes = v.bytes(); }}},
             [&] {
               if (!config.users.emplace(uid, rule).second) fail_invalid("uid {} comes twice", uid);
             });
}

void read_buffer(Value table, Config& config) {
  StartupBuffer buffer;
  v1::BufferKey& key = *buffer.request.mutable_key();
  v1::BufferSpec& spec = *buffer.request.mutable_spec();
  Shape shape;
  int nodes = 1;
  const auto for_moe = [&]() -> Shape& {
    shape.moe = true;
    return shape;
  };
  const auto read_devices = [&](Value v) {
    for (const std::string& uuid : texts_of(v)) buffer.request.add_device_uuids(uuid);
  };
  const auto read_allowed = [&](Value v) {
    for (Value item : v.list()) spec.add_allowed_uids(id_of(item));
  };
  const auto finish = [&] {
    if (shape.moe && (shape.num_experts == 0 || shape.top_k == 0))
      fail_invalid("an MoE buffer needs both num_experts and top_k");
    set_shape(spec, shape);
    spread_over(spec, nodes);
    validate(buffer.request);
    if (!config.buffers.emplace(Key::from(key), buffer).second)
      fail_invalid("{} comes twice", Key::from(key).label());
  };
  read_table(
      table, "buffer",
      {{"name", [&](Value v) { key.set_name(plain_name("buffer name", v.text())); }, true},
       {"namespace", [&](Value v) { key.set_namespace_(plain_name("namespace", v.text())); }},
       {"world_size",
        [&](Value v) { spec.set_world_size(static_cast<int>(v.integer(1, kMaxWorld))); }, true},
       {"nodes", [&](Value v) { nodes = static_cast<int>(v.integer(1, kMaxIslands)); }},
       {"peer_access", [&](Value v) { spec.set_no_peer_access(!v.flag()); }},
       {"max_tokens", [&](Value v) { shape.max_tokens = v.integer(1, kMaxTokens); }, true},
       {"hidden", [&](Value v) { shape.hidden = v.integer(1, kMaxHidden); }, true},
       {"dtype", [&](Value v) { shape.dtype = parse_dtype(v.text()); }},
       {"num_experts",
        [&](Value v) { for_moe().num_experts = static_cast<int>(v.integer(1, kMaxExperts)); }},
       {"top_k", [&](Value v) { for_moe().top_k = static_cast<int>(v.integer(1, kMaxTopK)); }},
       {"role", [&](Value v) { for_moe().role = parse_role(v.text()); }},
       {"elastic", [&](Value v) { shape.elastic = v.flag(); }},
       {"mask_lost", [&](Value v) { shape.mask_lost = v.flag(); }},
       {"shared_arenas", [&](Value v) { shape.shared_arenas = v.flag(); }},
       {"multicast", [&](Value v) { shape.multicast = v.flag(); }},
       {"launch", [&](Value v) { spec.set_launch(parse_launch(v.text())); }},
       {"arena_bytes", [&](Value v) { spec.set_arena_bytes(v.bytes()); }},
       {"one_shot_max_bytes", [&](Value v) { shape.one_shot_max_bytes = v.bytes(); }},
       {"devices", read_devices},
       {"owner_uid", [&](Value v) { buffer.owner = id_of(v); }},
       {"allowed_uids", read_allowed}},
      finish);
}

toml::table parse(const std::string& path) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error) || access(path.c_str(), R_OK) != 0) {
    fail_invalid("the config {} is not a file that this user can read", quote(path));
  }
  constexpr std::int64_t kMaxBytes = kMiB;
  if (std::filesystem::file_size(path, error) > kMaxBytes)
    fail_invalid("the config {} is over {}, which is the limit", quote(path),
                 human_bytes(kMaxBytes));
  std::ostringstream contents;
  contents << std::ifstream(path).rdbuf();
  const std::string text = contents.str();
  // Each dot of a key is a level of the parser's recursion.
  constexpr int kMaxDots = 8192;
  if (std::ranges::count(text, '.') > kMaxDots)
    fail_invalid("the config {} has over {} dots, which is the limit", quote(path), kMaxDots);
  try {
    return toml::parse(text, path);
  } catch (const toml::parse_error& problem) {
    fail_invalid("{}:{}: {}; the file must be TOML in UTF-8", path,
                 std::max<int>(static_cast<int>(problem.source().begin.line), 1),
                 plain(problem.description()));
  }
}

}  // namespace

Config read_config(const std::string& path) {
  Config config;
  const auto read_admins = [&](Value v) {
    config.admin_uids.clear();
    for (Value item : v.list()) config.admin_uids.insert(id_of(item));
  };
  const auto each = [&](void (*read)(Value, Config&)) {
    return [&config, read](Value v) {
      for (Value item : v.list()) read(item, config);
    };
  };
  const toml::table root = parse(path);
  read_table(
      ConfigValue(root), "",
      {{"socket", [&](Value v) { check_socket_path(fd_socket_path(config.socket = v.text())); }},
       {"socket_mode", [&](Value v) { config.socket_mode = mode_of(v); }},
       {"socket_group", [&](Value v) { config.socket_group = group_of(v); }},
       {"backend", [&](Value v) { config.backend = v.one_of({"auto", "cuda", "host"}); }},
       {"metrics_address",
        [&](Value v) { check_metrics_address(config.metrics_address = v.text()); }},
       {"log_format", [&](Value v) { config.log_format = v.one_of({"text", "json"}); }},
       {"log_level", [&](Value v) { config.log_level = v.one_of({"info", "warning", "error"}); }},
       {"grace_seconds", [&](Value v) { config.grace = seconds_of(v); }},
       {"drain_seconds", [&](Value v) { config.drain = seconds_of(v); }},
       {"linger_microseconds",
        [&](Value v) { config.linger = std::chrono::microseconds(v.integer(0, kMostLingerUs)); }},
       {"peer_access", [&](Value v) { config.peer_access = v.one_of({"try", "trust", "off"}); }},
       {"nccl_library", [&](Value v) { config.nccl_library = v.text(); }},
       {"node_timeout_seconds", [&](Value v) { config.node_timeout = seconds_of(v, 1); }},
       {"admin_uids", read_admins},
       {"limits", [&](Value v) { read_limits(v, config.limits); }},
       {"user", each(read_user)},
       {"buffer", each(read_buffer)}});
  return config;
}

void check_metrics_address(std::string_view address) {
  const std::size_t colon = address.rfind(':');
  const std::string_view digits = address.substr(colon + 1);
  std::uint16_t port = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), port);
  if (colon == std::string_view::npos || colon == 0 || error != std::errc() ||
      end != digits.end() || address.find_first_of(", /") != std::string_view::npos) {
    fail_invalid("{} is not HOST:PORT, such as 127.0.0.1:9464", quote(address));
  }
}

}  // namespace commd::daemon
