// Reads rows of a table in the type of the arithmetic.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "cc/core/kernels.h"
#include "cc/core/prefetch.h"

namespace embag {

// Sums whole rows, as one panel of columns after another.
template <typename A>
class Summer {
 public:
  Summer() = default;
  Summer(Storage storage, bool weighted, int64_t rows, int64_t width) {
    for (int64_t column = 0; column < width; column += panels_.back().columns) {
      Panel<A>& panel =
          panels_.emplace_back(ActiveKernels<A>().panel_at(storage, weighted, column, width));
      panel.rows_ahead =
          RowsAhead(RowBytes(storage, panel.columns), rows * RowBytes(storage, width));
    }
  }

  void operator()(const SumJob<A>& job, int64_t first_bag, int64_t end_bag, A* out) const {
    for (const Panel<A>& panel : panels_) panel.sum(job, panel, first_bag, end_bag, out);
  }

 private:
  std::vector<Panel<A>> panels_;
};

// Single rows, clipped to max_norm, for the work that is more than a sum.
template <typename A>
class RowReader {
 public:
  explicit RowReader(const Table& table)
      : table_(table), copy_(table.storage, false, table.rows, table.width) {}

  int64_t rows_ahead() const { return RowsAhead(table_.row_bytes()); }
  void Prefetch(int64_t row) const { embag::Prefetch(Address(row), table_.row_bytes()); }

  // The row, in the table itself or in `buffer`.
  const A* Read(int64_t row, A* buffer) const {
    const A* const values = ReadUnclipped(row, buffer);
    return table_.clips() ? Clip(values, buffer) : values;
  }

  const A* ReadUnclipped(int64_t row, A* buffer) const {
    const A* values = reinterpret_cast<const A*>(Address(row));
    if (table_.storage != Storage::kFloat32 && table_.storage != Storage::kFloat64) {
      const int64_t splits[] = {0, 1};
      copy_({Address(0), table_.row_bytes(), table_.width, &row, nullptr, splits, 1}, 0, 1, buffer);
      values = buffer;
    }
    return values;
  }

  // `row` itself if it is within max_norm, and otherwise `out`.
  const A* Clip(const A* row, A* out) const {
    if (table_.norm_type != 2) return ClipByUnitRow(row, out);
    const double squares = ActiveKernels<A>().dot(row, row, table_.width);
    const double excess = std::sqrt(squares) / table_.max_norm;
    // Within these bounds, no square that matters has overflowed or vanished.
    if (!(squares > 1e-25 && squares < 1e30 && excess < 1e30)) return ClipByUnitRow(row, out);
    if (excess <= 1) return row;
    const A divisor = excess;
    ActiveKernels<A>().divide({out, row, &divisor, table_.width});
    return out;
  }

 private:
  const char* Address(int64_t row) const {
    return static_cast<const char*>(table_.data) + row * table_.row_bytes();
  }

  // Works on the row over its largest value, so nothing overflows. Only finite rows are clipped.
  const A* ClipByUnitRow(const A* row, A* out) const {
    const double p = table_.norm_type;
    double largest = 0, powers = 0;
    for (int64_t c = 0; c < table_.width; ++c) {
      if (!std::isfinite(row[c])) return row;
      largest = std::max<double>(largest, std::abs(row[c]));
    }
    if (largest == 0) return row;
    double factor = table_.max_norm;
    if (std::isfinite(p)) {
      for (int64_t c = 0; c < table_.width; ++c) {
        const double unit = std::abs(row[c]) / largest;
        powers += p == 1 ? unit : std::pow(unit, p);
      }
      factor *= std::pow(powers, -1 / p);
    }
    if (largest <= factor) return row;
    for (int64_t c = 0; c < table_.width; ++c) out[c] = row[c] / largest * factor;
    return out;
  }

  const Table& table_;
  Summer<A> copy_;
};

}  // namespace embag
