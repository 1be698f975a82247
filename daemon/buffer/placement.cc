#include "daemon/buffer/placement.h"

#include "proto/convert.h"

namespace commd::daemon {
namespace {

std::vector<v1::Device> describe_devices(const Platform& platform, const v1::Record& record) {
  std::vector<v1::Device> devices;
  for (const int device : devices_of(platform, record))
    devices.push_back(device == kNoDevice ? v1::Device() : platform.devices().at(device));
  return devices;
}

}  // namespace

std::vector<int> devices_of(const Platform& platform, const v1::Record& record) {
  std::vector<int> devices;
  for (int rank = 0; const std::string& uuid : record.device_uuids())
    devices.push_back(includes(record.absent_ranks(), rank++) ? kNoDevice
                                                              : platform.find_device(uuid));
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

std::string decide_relay(Services& services, v1::Record& record) {
  v1::BufferSpec& spec = *record.mutable_spec();
  const std::string gap = find_peer_gap(describe_devices(services.platform, record));
  if (!gap.empty()) spec.set_no_peer_access(true);
  if (!is_relayed(spec)) return "";
  validate(spec);
  services.relays.nccl();
  std::string reason = spec.nodes() > 1 ? fmt::format("it spans {} nodes", spec.nodes()) : "";
  if (!spec.no_peer_access()) return reason;
  return reason + (reason.empty() ? "" : ", and ") +
         (gap.empty() ? "peer access is turned off" : gap);
}

LaunchChoice choose_launch(const Platform& platform, const v1::Record& record, v1::Launch requested,
                           std::span<const Join> joins) {
  const std::vector<v1::Device> devices = describe_devices(platform, record);
  return choose_launch(platform.backend(), requested, joins, devices,
                       {platform.devices().size() < devices.size(),
                        record.spec().moe().shared_arenas(), is_relayed(record.spec())});
}

}  // namespace commd::daemon
