#pragma once

#include <filesystem>
#include <vector>

#include "commd/v1/record.pb.h"
#include "daemon/requests.h"

namespace commd::daemon {

/// The folder in which a daemon leaves a record of each buffer for its successor.
class Records {
 public:
  /// Throws unless the folder is, or can be made, this user's alone.
  explicit Records(std::filesystem::path folder);

  /// A record that is damaged is logged and renamed. One from a later commd is logged and left.
  [[nodiscard]] std::vector<v1::Record> load() const;
  /// Replaces the record in one step.
  void save(v1::Record record) const;
  void remove(const Key& key) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(const Key& key) const;

  std::filesystem::path folder_;
};

}  // namespace commd::daemon
