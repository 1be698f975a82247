#include "daemon/buffer/placement.h"

#include "daemon/buffer/change.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

std::vector<v1::Device> describe_devices(const Platform& platform, const v1::Record& record) {
  std::vector<v1::Device> devices;
  for (const int device : devices_of(platform, record))
    devices.push_back(device == kNoDevice ? v1::Device() : platform.devices().at(device));
  return devices;
}

std::string why_turned_off(const Config& config, std::span<const Join> joins) {
  if (config.peer_access == "off") return "the daemon's config";
  if (nccl::is_p2p_disabled()) return "NCCL's variables in the daemon's environment";
  if (std::ranges::any_of(joins, &Join::nccl_p2p_disabled))
    return "NCCL's variables in a worker's environment";
  return "";
}

}  // namespace

std::vector<int> devices_of(const Platform& platform, const v1::Record& record) {
  std::vector<int> devices;
  for (int rank = 0; const std::string& uuid : record.device_uuids())
    devices.push_back(includes(record.absent_ranks(), rank++) ? kNoDevice
                                                              : platform.find_device(uuid));
  return devices;
}

std::vector<int> devices_of(const Platform& platform, std::span<const Join> joins) {
  std::vector<int> devices;
  for (const Join& join : joins)
    devices.push_back(join.has_device() ? platform.find_device(join.device().uuid()) : kNoDevice);
  return devices;
}

void place_ranks(const Services& services, const v1::CreateBufferRequest& request,
                 v1::Record& record) {
  const uid_t owner = record.owner_uid();
  *record.mutable_device_uuids() = request.device_uuids();
  for (const std::string& uuid : request.device_uuids())
    require_device(services.config, owner, uuid);
  if (!request.device_uuids().empty()) return;

  std::vector<std::string> own;
  for (const v1::Device& device : services.platform.devices()) {
    if (may_use_device(services.config, owner, device.uuid())) own.push_back(device.uuid());
  }
  if (own.empty()) require_device(services.config, owner, services.platform.devices()[0].uuid());
  const int world_size = record.spec().world_size();
  if (own.size() > 1 && std::ssize(own) < world_size)
    fail_invalid("there are {} devices for {} ranks; name one for each", own.size(), world_size);
  for (int rank = 0; rank < world_size; ++rank) record.add_device_uuids(own.at(rank % own.size()));
}

void try_peer_access(Services& services, Lock& lock, const std::vector<int>& devices,
                     std::span<const Join> joins) {
  if (services.config.peer_access != "try" || !spans_gpus(devices) ||
      !why_turned_off(services.config, joins).empty())
    return;
  unlocked(lock, [&] { services.peer_access.try_pairs(devices, services.stopping); });
  services.require_serving();
}

std::string find_peer_gap(const Services& services, std::span<const int> devices,
                          std::span<const Join> joins) {
  if (!spans_gpus(devices)) return "";
  const std::string off = why_turned_off(services.config, joins);
  return off.empty() ? services.peer_access.find_gap(devices)
                     : "peer access is turned off by " + off;
}

std::string decide_relay(Services& services, v1::Record& record, std::span<const Join> joins) {
  const std::vector<int> devices = devices_of(services.platform, record);
  // What an operator's buffer is created with is for good, so only the driver's word counts then.
  const std::string gap = joins.empty() ? services.peer_access.find_claimed_gap(devices)
                                        : find_peer_gap(services, devices, joins);
  if (!gap.empty() && !record.spec().no_peer_access()) {
    // An operator's buffer gets its slots back when these workers have left.
    if (!joins.empty()) keep_operators_state(v1::Record(record), record);
    record.mutable_spec()->set_no_peer_access(true);
  }
  v1::BufferSpec spec = record.spec();
  if (!is_relayed(spec)) return "";
  std::string reason = spec.nodes() > 1 ? fmt::format("it spans {} nodes", spec.nodes()) : "";
  if (spec.no_peer_access())
    reason += (reason.empty() ? "" : ", and ") + (gap.empty() ? "peer access is turned off" : gap);
  if (std::ranges::any_of(joins, &Join::refuses_relay))
    throw Error(ErrorCode::kUnavailable, reason);
  try {
    for (const Join& join : joins) {
      if (join.spec().launch() != v1::LAUNCH_UNSPECIFIED) spec.set_launch(join.spec().launch());
    }
    validate(spec);
    services.relays.nccl();
  } catch (const Error& error) {
    if (gap.empty()) throw;
    fail(ErrorCode::kUnavailable, "{}; so it needs NCCL, but {}", gap, error.what());
  }
  return reason;
}

LaunchChoice choose_launch(const Platform& platform, const v1::Record& record, v1::Launch requested,
                           std::span<const Join> joins) {
  const std::vector<v1::Device> devices = describe_devices(platform, record);
  return choose_launch(platform.backend(), requested, joins, devices,
                       {platform.devices().size() < devices.size(),
                        record.spec().moe().shared_arenas(), is_relayed(record.spec())});
}

}  // namespace commd::daemon
