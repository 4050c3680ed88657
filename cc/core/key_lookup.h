// Turns the keys of a call into rows, for any number of features and tables.
#pragma once

#include <optional>
#include <vector>

#include "cc/core/key_map.h"
#include "cc/core/threads.h"
#include "cc/core/types.h"

namespace embag {

struct KeyedTable {
  std::optional<KeyMap> map;  // without one, every key is hashed
  int64_t hashed_rows = 0;    // keys without a row are hashed to this many first rows, or left out
  int64_t padding = kNoId;    // a key that is left out
  // A key whose row has changed hands since this version of the map counts as having none.
  std::optional<int64_t> as_of;
};

struct KeyList {
  int table = 0;
  Ids keys;
  int64_t* rows = nullptr;             // kNoId for a key that is left out
  const int64_t* positions = nullptr;  // of each key's row in `rows`; null means the key's own
  int64_t missing = kNoId;  // for a key that is not left out, but has no row and is not hashed
};

// The rows that a call has set aside, and what KeyMap::Place must be given for them.
struct Reserved {
  std::vector<int64_t> rows;
  std::vector<KeyEntry> entries;
};

// Changes nothing.
void FindKeys(const std::vector<KeyedTable>& tables, const std::vector<KeyList>& lists,
              const Threads& threads);

// For a call that trains. New keys are served in the order of the lists, whatever the threads.
std::vector<Reserved> AdmitKeys(std::vector<KeyedTable>& tables, const std::vector<KeyList>& lists,
                                int trainer, bool with_gradient, const Threads& threads);

}  // namespace embag
