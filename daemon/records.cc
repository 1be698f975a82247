#include "daemon/records.h"

#include <google/protobuf/util/json_util.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <fstream>
#include <sstream>

#include "kernels/core/fail.h"
#include "kernels/core/text.h"

namespace commd::daemon {
namespace {

namespace fs = std::filesystem;
namespace json = google::protobuf::util;

constexpr std::uint32_t kFormatVersion = 1;

v1::Record parse(const fs::path& path) {
  constexpr std::uintmax_t kMaxBytes = 64 * kKiB;
  std::error_code error;
  if (fs::file_size(path, error) > kMaxBytes) fail(kBad, "it is not a small file");
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  json::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  v1::Record record;
  if (!json::JsonStringToMessage(text.str(), &record, options).ok() ||
      record.format_version() == 0) {
    fail(kBad, "it is not a record in JSON");
  }
  return record;
}

void validate_record(const v1::Record& record) {
  validate(record.spec());
  validate(record.first_spec());
  if (record.device_uuids_size() != record.spec().world_size() ||
      record.device_uuids_size() != record.first_spec().world_size()) {
    fail(kBad, "it has {} devices for {} ranks", record.device_uuids_size(),
         record.spec().world_size());
  }
}

}  // namespace

Records::Records(fs::path folder) : folder_(std::move(folder)) {
  struct stat info{};
  if (mkdir(folder_.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    fail_errno("create " + quote(folder_.native()));
  }
  // Whoever can write here could give themselves buffers.
  if (lstat(folder_.c_str(), &info) != 0 || !S_ISDIR(info.st_mode) || info.st_uid != geteuid() ||
      chmod(folder_.c_str(), S_IRWXU) != 0) {
    fail(ErrorCode::kConflict, "{} must be a folder that belongs to uid {}; move it away",
         quote(folder_.native()), geteuid());
  }
}

/// Two names of the greatest length would not fit in one file name.
fs::path Records::path_of(const Key& key) const {
  return folder_ / (key.name_space + ".d") / (key.name + ".json");
}

std::vector<v1::Record> Records::load() const {
  std::vector<fs::path> paths;
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(folder_)) {
    if (file.path().native().ends_with(".json")) paths.push_back(file.path());
  }
  std::vector<v1::Record> records;
  for (const fs::path& path : paths) {
    try {
      v1::Record record = parse(path);
      if (record.format_version() > kFormatVersion) {
        spdlog::error("the record {} has format {}, and this commd reads up to {}; upgrade it",
                      quote(path.native()), record.format_version(), kFormatVersion);
        continue;
      }
      validate_record(record);
      if (path != path_of(Key::from(record.key()))) fail(kBad, "it is another buffer's");
      records.push_back(std::move(record));
    } catch (const Error& error) {
      std::error_code ignored;
      fs::rename(path, path.native() + ".damaged", ignored);
      spdlog::error("the record {} is damaged, and has been set aside with the suffix .damaged: {}",
                    quote(path.native()), error.what());
    }
  }
  return records;
}

/// Nothing is synced: the memory that a record describes does not survive a power cut either.
void Records::save(v1::Record record) const {
  record.set_format_version(kFormatVersion);
  json::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  std::string text;
  if (!json::MessageToJsonString(record, &text, options).ok()) {
    fail(ErrorCode::kInternal, "cannot write its record as JSON");
  }
  const fs::path path = path_of(Key::from(record.key()));
  const fs::path draft = folder_ / "draft";
  mkdir(path.parent_path().c_str(), S_IRWXU);
  std::ofstream file(draft);
  file << text;
  file.close();
  if (!file || rename(draft.c_str(), path.c_str()) != 0) {
    const int number = errno;
    fail_errno("write " + quote(path.native()), number);
  }
}

void Records::remove(const Key& key) const {
  const fs::path path = path_of(key);
  unlink(path.c_str());
  rmdir(path.parent_path().c_str());  // If it is now empty.
}

}  // namespace commd::daemon
