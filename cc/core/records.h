// Rows of a table as records: all the columns of one row in adjacent bytes. Shuffling records costs
// a few cache misses for a row, where shuffling columns costs one or two for each of its values.
//
// A record holds each column in turn: the 32-bit lengths of its lists, from the outermost level in,
// and then its values. A string is a list of bytes. So the row {7, ["ab", "c"]} is
//
//   7 | 2 | 2 1 | a b c
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

namespace embag {

// Most values are a few bytes long, for which a call of memcpy costs more than the copying.
inline void CopyBytes(char* to, const char* from, int64_t bytes) {
  if (bytes >= 8 && bytes <= 16) {
    std::memcpy(to, from, 8);
    std::memcpy(to + bytes - 8, from + bytes - 8, 8);
  } else if (bytes == 4) {
    std::memcpy(to, from, 4);
  } else if (bytes) {
    std::memcpy(to, from, bytes);
  }
}

// A buffer of which every record takes a stretch. tf_embag/data/records.py lays out the same
// struct.
struct RecordPart {
  const char* items;
  const int64_t* bounds;  // of each row's items; null if every row has one
  int64_t item_bytes;
};

// Sets the rows + 1 `offsets` at which the records start and end.
void MeasureRecords(const RecordPart* parts, int64_t count, int64_t rows, int64_t* offsets);

void WriteRecords(const RecordPart* parts, int64_t count, int64_t rows, const int64_t* offsets,
                  char* records);

// Copies the records `rows` one after another.
void TakeRecords(const char* records, const int64_t* offsets, const int64_t* rows, int64_t count,
                 char* taken);

// Reads some of the records back into columns, one level after another. A method that returns
// false has found that the records do not hold what it was asked for.
class RecordReader {
 public:
  bool Open(const char* records, int64_t bytes, const int64_t* offsets, int64_t count,
            const int64_t* rows, int64_t row_count);

  // The next column starts with `repeats` lists or values in each row.
  void StartColumn(int32_t repeats) { repeats_ = repeats, nested_ = false; }
  // How many lists or values come next, in all the rows together.
  int64_t items() const { return nested_ ? bounds_.back() : rows() * repeats_; }
  // Whether the records are long enough for that many, so that it is safe to allocate them.
  bool CanHold(int64_t item_bytes) const { return items() <= bytes_ / item_bytes; }

  bool ReadSplits(int64_t* splits);  // items() + 1 of them
  // One of these two ends a column.
  bool ReadValues(int64_t value_bytes, char* values);
  template <typename Take>
  bool ReadStrings(Take take);

 private:
  struct Unread {
    const char *next, *end;
  };

  int64_t rows() const { return static_cast<int64_t>(unread_.size()); }
  int64_t ItemsOf(int64_t row) const {
    return nested_ ? bounds_[row + 1] - bounds_[row] : repeats_;
  }

  // A batch's records outgrow the second-level cache, and each column passes over them all.
  Unread Visit(int64_t row) const {
    if (row + 16 < rows()) {
      __builtin_prefetch(unread_[row + 16].next);
      __builtin_prefetch(unread_[row + 16].next + 16);
    }
    return unread_[row];
  }

  std::unique_ptr<char[]> copy_;
  int64_t bytes_ = 0, repeats_ = 1;
  std::vector<Unread> unread_;
  std::vector<int64_t> bounds_;  // of each row's items, once a level of lists has been read
  bool nested_ = false;
};

template <typename Take>
bool RecordReader::ReadStrings(Take take) {
  for (int64_t row = 0, row_count = rows(); row < row_count; ++row) {
    const auto [lengths, end] = Visit(row);
    const int64_t count = ItemsOf(row);
    if (count > (end - lengths) / 4) return false;
    const char* text = lengths + 4 * count;
    for (int64_t i = 0; i < count; ++i) {
      uint32_t length;
      std::memcpy(&length, lengths + 4 * i, 4);
      if (length > end - text) return false;
      take(text, length);
      text += length;
    }
    unread_[row].next = text;
  }
  return true;
}

}  // namespace embag
