#include "daemon/buffer/records.h"

#include <google/protobuf/util/json_util.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <fstream>
#include <sstream>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::daemon {
namespace {

namespace fs = std::filesystem;
namespace json = google::protobuf::util;

constexpr std::uint32_t kFormatVersion = 1;
constexpr const char* kTopic = "records";

v1::Record parse(const fs::path& path) {
  constexpr std::uintmax_t kMaxBytes = 64 * kKiB;
  std::error_code error;
  if (fs::file_size(path, error) > kMaxBytes) fail_invalid("it is not a small file");
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  json::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  v1::Record record;
  if (!json::JsonStringToMessage(text.str(), &record, options).ok() ||
      record.format_version() == 0) {
    fail_invalid("it is not a record in JSON");
  }
  return record;
}

void validate_record(const v1::Record& record) {
  validate(record.spec());
  validate(record.first_spec());
  if (record.device_uuids_size() != record.spec().world_size() ||
      record.device_uuids_size() != record.first_spec().world_size()) {
    fail_invalid("it has {} devices for {} ranks", record.device_uuids_size(),
                 record.spec().world_size());
  }
}

std::string to_json(v1::Record record) {
  record.set_format_version(kFormatVersion);
  json::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  std::string text;
  if (!json::MessageToJsonString(record, &text, options).ok()) {
    fail(ErrorCode::kInternal, "cannot write its record as JSON");
  }
  return text;
}

[[noreturn]] void fail_on(std::string_view verb, const fs::path& path) {
  const int number = errno;
  fail_errno(fmt::format("{} {}", verb, quote(path.native())), number);
}

}  // namespace

void Records::prepare_folder() const {
  struct stat info{};
  if (mkdir(folder_.c_str(), S_IRWXU) != 0 && errno != EEXIST) fail_on("create", folder_);
  // Whoever can write here could give themselves buffers.
  if (lstat(folder_.c_str(), &info) != 0 || !S_ISDIR(info.st_mode) || info.st_uid != geteuid()) {
    fail(ErrorCode::kConflict, "{} must be a folder that belongs to uid {}; move it away",
         quote(folder_.native()), geteuid());
  }
  if ((info.st_mode & ACCESSPERMS) != S_IRWXU && chmod(folder_.c_str(), S_IRWXU) != 0)
    fail_on("keep other users out of", folder_);
}

/// Two names of the greatest length would not fit in one file name.
fs::path Records::path_of(const Key& key) const {
  return folder_ / (key.name_space + ".d") / (key.name + ".json");
}

std::vector<v1::Record> Records::load() {
  std::vector<fs::path> paths;
  try {
    prepare_folder();
    for (const fs::directory_entry& file : fs::recursive_directory_iterator(folder_)) {
      if (file.path().native().ends_with(".json")) paths.push_back(file.path());
    }
  } catch (const std::exception& error) {
    problems_.note(kTopic, error.what());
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
      if (path != path_of(Key::from(record.key()))) fail_invalid("it is another buffer's");
      texts_[Key::from(record.key())] = to_json(record);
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
void Records::write(const Key& key, const std::string& text) const {
  prepare_folder();
  const fs::path path = path_of(key);
  const fs::path draft = folder_ / "draft";
  if (mkdir(path.parent_path().c_str(), S_IRWXU) != 0 && errno != EEXIST) fail_on("write", path);
  std::ofstream file(draft);
  if (!file) fail_on("write", path);
  file << text;
  file.close();
  if (!file || rename(draft.c_str(), path.c_str()) != 0) fail_on("write", path);
}

void Records::unlink_file(const Key& key) const {
  const fs::path path = path_of(key);
  if (access(path.c_str(), F_OK) != 0) return;
  prepare_folder();
  if (unlink(path.c_str()) != 0) fail_on("remove", path);
  rmdir(path.parent_path().c_str());  // If it is now empty.
}

void Records::save(const v1::Record& record) {
  const Key key = Key::from(record.key());
  std::string text = to_json(record);
  write(key, text);
  texts_[key] = std::move(text);
  stale_.erase(key);
}

void Records::remove(const Key& key) {
  unlink_file(key);
  texts_.erase(key);
  stale_.erase(key);
}

void Records::save_when_possible(const v1::Record& record) {
  const Key key = Key::from(record.key());
  std::string text = to_json(record);
  if (std::exchange(texts_[key], text) != text) catch_up(key);
}

void Records::remove_when_possible(const Key& key) {
  if (texts_.erase(key) > 0) catch_up(key);
}

bool Records::catch_up(const Key& key) {
  try {
    const auto found = texts_.find(key);
    found == texts_.end() ? unlink_file(key) : write(key, found->second);
    stale_.erase(key);
  } catch (const Error& error) {
    stale_.insert(key);
    problems_.note(kTopic, error.what());
  }
  return !stale_.contains(key);
}

void Records::find_deleted() {
  constexpr std::size_t kAtOnce = 64;
  const auto is_gone = [&](const Key& key) { return access(path_of(key).c_str(), F_OK) != 0; };
  bool found = false;
  for (std::size_t count = 0; count < std::min(kAtOnce, texts_.size()); ++count) {
    const auto next = texts_.upper_bound(last_checked_);
    last_checked_ = (next == texts_.end() ? texts_.begin() : next)->first;
    found = found || (!stale_.contains(last_checked_) && is_gone(last_checked_));
  }
  if (!found) return;
  spdlog::warn("records in {} were deleted, and are being written again", quote(folder_.native()));
  for (const auto& [key, text] : texts_) {
    if (is_gone(key)) stale_.insert(key);
  }
}

void Records::mend() {
  find_deleted();
  try {
    prepare_folder();
    if (access(folder_.c_str(), W_OK) != 0) fail_on("write in", folder_);
  } catch (const Error& error) {
    return problems_.note(kTopic, error.what());
  }
  while (!stale_.empty()) {
    if (!catch_up(Key(*stale_.begin()))) return;
  }
  problems_.note(kTopic, "");
}

}  // namespace commd::daemon
