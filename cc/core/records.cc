#include "cc/core/records.h"

#include <algorithm>
#include <new>

namespace embag {
namespace {

// The records of this many rows stay in the first-level cache while each part is added to them.
constexpr int64_t kTileRows = 64;
// The processor's own prefetcher takes over within a longer record.
constexpr int64_t kPrefetchedRows = 8, kPrefetchedBytes = 512;
// With fewer, no count of items can overflow.
constexpr int64_t kMostRows = int64_t{1} << 31;

template <bool kBounded>
void WritePart(const RecordPart part, int64_t start, int64_t stop, char** cursors) {
  for (int64_t row = start; row < stop; ++row, ++cursors) {
    const int64_t first = kBounded ? part.bounds[row] : row;
    const int64_t bytes = (kBounded ? part.bounds[row + 1] - first : 1) * part.item_bytes;
    char* to = *cursors;
    *cursors = to + bytes;
    CopyBytes(to, part.items + first * part.item_bytes, bytes);
  }
}

}  // namespace

void MeasureRecords(const RecordPart* parts, int64_t count, int64_t rows, int64_t* offsets) {
  std::fill(offsets, offsets + rows + 1, 0);
  int64_t in_every_row = 0;
  for (int64_t p = 0; p < count; ++p) {
    const RecordPart part = parts[p];
    if (!part.bounds) {
      in_every_row += part.item_bytes;
      continue;
    }
    for (int64_t row = 0; row <= rows; ++row) offsets[row] += part.bounds[row] * part.item_bytes;
  }
  const int64_t start = offsets[0];
  for (int64_t row = 0; row <= rows; ++row) offsets[row] += row * in_every_row - start;
}

void WriteRecords(const RecordPart* parts, int64_t count, int64_t rows, const int64_t* offsets,
                  char* records) {
  char* cursors[kTileRows];
  for (int64_t start = 0; start < rows; start += kTileRows) {
    const int64_t stop = std::min(rows, start + kTileRows);
    for (int64_t row = start; row < stop; ++row) cursors[row - start] = records + offsets[row];
    for (int64_t p = 0; p < count; ++p) {
      (parts[p].bounds ? WritePart<true> : WritePart<false>)(parts[p], start, stop, cursors);
    }
  }
}

void TakeRecords(const char* records, const int64_t* offsets, const int64_t* rows, int64_t count,
                 char* taken) {
  for (int64_t i = 0; i < count; ++i) {
    if (i + 2 * kPrefetchedRows < count)
      __builtin_prefetch(offsets + rows[i + 2 * kPrefetchedRows]);
    if (i + kPrefetchedRows < count) {
      const int64_t* ahead = offsets + rows[i + kPrefetchedRows];
      const int64_t stop = std::min(ahead[1], ahead[0] + kPrefetchedBytes);
      for (int64_t at = ahead[0]; at < stop; at += 64) __builtin_prefetch(records + at);
    }
    const int64_t start = offsets[rows[i]], bytes = offsets[rows[i] + 1] - start;
    CopyBytes(taken, records + start, bytes);
    taken += bytes;
  }
}

bool RecordReader::Open(const char* records, int64_t bytes, const int64_t* offsets, int64_t count,
                        const int64_t* rows, int64_t row_count) {
  if (row_count >= kMostRows) return false;
  unread_.resize(row_count);
  bounds_.assign(row_count + 1, 0);
  bytes_ = 0;
  bool adjacent = true;
  for (int64_t i = 0; i < row_count; ++i) {
    if (rows[i] < 0 || rows[i] >= count) return false;
    const int64_t start = offsets[rows[i]], stop = offsets[rows[i] + 1];
    if (start < 0 || start > stop || stop > bytes) return false;
    unread_[i] = {records + start, records + stop};
    adjacent &= rows[i] == rows[0] + i;
    if (__builtin_add_overflow(bytes_, stop - start, &bytes_)) return false;
  }
  if (adjacent) return true;
  // Each column visits every row, and scattered rows lie on more pages than the TLB holds.
  copy_.reset(new (std::nothrow) char[bytes_]);
  if (!copy_) return false;
  const char* next = copy_.get();
  TakeRecords(records, offsets, rows, row_count, copy_.get());
  for (Unread& row : unread_) {
    row = {next, next + (row.end - row.next)};
    next = row.end;
  }
  return true;
}

bool RecordReader::ReadSplits(int64_t* splits) {
  int64_t total = 0, first = 0;
  *splits++ = 0;
  for (int64_t row = 0; row < rows(); ++row) {
    const int64_t last = nested_ ? bounds_[row + 1] : first + repeats_;
    auto [next, end] = Visit(row);
    if (last - first > (end - next) / 4) return false;
    for (; first < last; ++first, next += 4) {
      uint32_t length;
      std::memcpy(&length, next, 4);
      if (__builtin_add_overflow(total, length, &total)) return false;
      *splits++ = total;
    }
    unread_[row].next = next;
    bounds_[row + 1] = total;
  }
  nested_ = true;
  return true;
}

bool RecordReader::ReadValues(int64_t value_bytes, char* values) {
  if (!CanHold(value_bytes)) return false;
  for (int64_t row = 0, row_count = rows(); row < row_count; ++row) {
    const auto [next, end] = Visit(row);
    const int64_t bytes = ItemsOf(row) * value_bytes;
    if (bytes > end - next) return false;
    CopyBytes(values, next, bytes);
    values += bytes;
    unread_[row].next = next + bytes;
  }
  return true;
}

}  // namespace embag
