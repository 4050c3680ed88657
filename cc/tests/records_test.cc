#include "cc/core/records.h"

#include <numeric>

#include "cc/tests/harness.h"

namespace embag {
namespace {

// Row i holds the numbers {i, -i}, and a list of i % 3 strings, each of i % 20 letters.
struct Written {
  explicit Written(int rows) : offsets(rows + 1) {
    std::vector<int32_t> numbers;
    std::vector<uint32_t> counts, lengths;
    std::vector<int64_t> string_bounds{0}, byte_bounds{0};
    std::string text;
    for (int i = 0; i < rows; ++i) {
      numbers.insert(numbers.end(), {i, -i});
      counts.push_back(i % 3);
      for (int j = 0; j < i % 3; ++j) lengths.push_back(i % 20), text += Word(i, j);
      string_bounds.push_back(lengths.size());
      byte_bounds.push_back(text.size());
    }
    const auto bytes = [](const auto& v) { return reinterpret_cast<const char*>(v.data()); };
    const RecordPart parts[] = {{bytes(numbers), nullptr, 8},
                                {bytes(counts), nullptr, 4},
                                {bytes(lengths), string_bounds.data(), 4},
                                {text.data(), byte_bounds.data(), 1}};
    MeasureRecords(parts, 4, rows, offsets.data());
    records.resize(offsets.back());
    WriteRecords(parts, 4, rows, offsets.data(), records.data());
  }

  static std::string Word(int row, int place) { return std::string(row % 20, 'a' + place); }

  bool Open(RecordReader& reader, const std::vector<int64_t>& rows) const {
    return reader.Open(records.data(), records.size(), offsets.data(), offsets.size() - 1,
                       rows.data(), rows.size());
  }

  std::vector<int64_t> offsets;
  std::vector<char> records;
};

struct Columns {
  bool Read(RecordReader& reader) {
    reader.StartColumn(2);
    numbers.resize(reader.items());
    if (!reader.ReadValues(4, reinterpret_cast<char*>(numbers.data()))) return false;
    reader.StartColumn(1);
    splits.resize(reader.items() + 1);
    return reader.ReadSplits(splits.data()) &&
           reader.ReadStrings([&](const char* text, size_t n) { words.emplace_back(text, n); });
  }

  std::vector<int32_t> numbers;
  std::vector<int64_t> splits;
  std::vector<std::string> words;
};

TEST(RecordsGiveBackTheRowsThatAreAskedFor) {
  const Written written(150);
  std::vector<int64_t> rows(150);
  std::iota(rows.rbegin(), rows.rend(), 0);
  rows.push_back(77);
  RecordReader reader;
  Columns read;
  CHECK(written.Open(reader, rows) && read.Read(reader));
  for (size_t i = 0; i < rows.size(); ++i) {
    const int row = static_cast<int>(rows[i]);
    CHECK(read.numbers[2 * i] == row && read.numbers[2 * i + 1] == -row, row);
    CHECK(read.splits[i + 1] - read.splits[i] == row % 3, row);
    for (int j = 0; j < row % 3; ++j) {
      CHECK(read.words[read.splits[i] + j] == Written::Word(row, j), row);
    }
  }
}

TEST(AdjacentRecordsAreReadWhereTheyAre) {
  const Written written(9);
  RecordReader reader;
  Columns read;
  CHECK(written.Open(reader, {4, 5}) && read.Read(reader));
  CHECK(read.numbers == std::vector<int32_t>({4, -4, 5, -5}));
  CHECK(read.words == std::vector<std::string>({"aaaa", "aaaaa", "bbbbb"}));
}

TEST(RecordsThatAreCutShortOrMissingAreRefused) {
  Written written(6);
  RecordReader reader;
  CHECK(!written.Open(reader, {6}) && !written.Open(reader, {-1}));
  ++written.offsets[6];
  CHECK(!written.Open(reader, {5}));
  for (written.offsets[6] -= 2; written.offsets[6] >= written.offsets[5]; --written.offsets[6]) {
    CHECK(written.Open(reader, {5}) && !Columns().Read(reader), written.offsets[6]);
  }
  CHECK(!written.Open(reader, {5}));
}

}  // namespace
}  // namespace embag
