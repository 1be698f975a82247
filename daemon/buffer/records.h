#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <vector>

#include "commd/v1/record.pb.h"
#include "daemon/buffer/problems.h"
#include "daemon/spec/requests.h"

namespace commd::daemon {

/// The folder in which a daemon leaves a record of each buffer for its successor. It is used only
/// while it is, or can be made, this user's alone. The registry's mutex guards this.
class Records {
 public:
  Records(std::filesystem::path folder, Problems& problems)
      : folder_(std::move(folder)), problems_(problems) {}

  /// A record that is damaged is logged and renamed. One from a later commd is logged and left.
  [[nodiscard]] std::vector<v1::Record> load();

  // For what must not happen unless it is recorded. Each is one step, or throws.
  void save(const v1::Record& record);
  void remove(const Key& key);
  // For what happens in any case. mend() tries again if they fail.
  void save_when_possible(const v1::Record& record);
  void remove_when_possible(const Key& key);

  /// Also writes records again that have been deleted, of which it looks for a few each time.
  void mend();

 private:
  void prepare_folder() const;
  [[nodiscard]] std::filesystem::path path_of(const Key& key) const;
  void write(const Key& key, const std::string& text) const;
  void unlink_file(const Key& key) const;
  void find_deleted();
  /// False if the record's file is still not as it should be.
  bool catch_up(const Key& key);

  std::filesystem::path folder_;
  Problems& problems_;
  std::map<Key, std::string> texts_;  // What should be there.
  std::set<Key> stale_;
  Key last_checked_;
};

}  // namespace commd::daemon
