// A narrow linear layer in bf16, from float32 weights, and all its gradients in one pass. It needs AVX-512
// BF16.
//
// The instruction multiplies pairs of neighbours along a product's depth, so a right operand is packed as
// [panels, depth / 2, PANEL] pairs. Each thread packs the weights for itself, and keeps to its own rows.

using Pair = float;                                               // two bf16, which are only moved
constexpr int64_t PANEL = 64, VECTORS = PANEL / LANES, TILE = 4;  // TILE x VECTORS sums stay in registers
constexpr int64_t CHUNK = 128;                                    // rows, whose operands stay in the cache

// finish(row, column, sums) gets each vector of start(row, column) + left x right, in `panels` panels.
// `left(row)` is where a row's pairs begin, which are `Step` apart.
template <int64_t Step, typename Left, typename Start, typename Finish>
C10_ALWAYS_INLINE void multiply(Left left, const Pair* right, int64_t rows, int64_t pairs, int64_t panels,
                                Start start, Finish finish) {
  for (int64_t panel = 0; panel < panels; panel++, right += pairs * PANEL) {
    for (int64_t row = 0; row < rows; row += TILE) {
      const Pair* lines[TILE];
      __m512 sums[TILE][VECTORS];
#pragma GCC unroll 4
      for (int i = 0; i < TILE; i++) {
        lines[i] = left(std::min(row + i, rows - 1));
#pragma GCC unroll 4
        for (int j = 0; j < VECTORS; j++) sums[i][j] = start(row + i, panel * PANEL + j * LANES);
      }
      for (int64_t pair = 0; pair < pairs; pair++) {
#pragma GCC unroll 4
        for (int i = 0; i < TILE; i++) {
          const auto factor = __m512bh(_mm512_broadcastd_epi32(_mm_loadu_si32(lines[i] + pair * Step)));
#pragma GCC unroll 4
          for (int j = 0; j < VECTORS; j++)
            sums[i][j] = _mm512_dpbf16_ps(sums[i][j], factor,
                                          __m512bh(_mm512_loadu_ps(right + pair * PANEL + j * LANES)));
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < TILE; i++) {
#pragma GCC unroll 4
        for (int j = 0; j < VECTORS; j++)
          if (row + i < rows) finish(row + i, panel * PANEL + j * LANES, Vector(sums[i][j]));
      }
    }
  }
}

// LANES values as bf16, each in the lower half of a pair.
C10_ALWAYS_INLINE __m512i halves(const at::BFloat16* from) {
  return _mm512_cvtepu16_epi32(_mm256_loadu_epi16(from));
}
C10_ALWAYS_INLINE __m512i halves(const float* from) {
  return _mm512_cvtepu16_epi32(__m256i(_mm512_cvtneps_pbh(load(from))));
}

// Pack matrix [depth, columns]. An odd depth gets a row of zeros.
template <typename Stored>
void pack(Pair* to, const Stored* matrix, int64_t depth, int64_t columns) {
  const int64_t pairs = (depth + 1) / 2;
  for (int64_t pair = 0; pair < pairs; pair++) {
    for (int64_t column = 0; column < columns; column += LANES) {
      const Stored* first = matrix + 2 * pair * columns + column;
      const __m512i second = 2 * pair + 1 < depth ? halves(first + columns) : _mm512_setzero_si512();
      Pair* place = to + (column / PANEL * pairs + pair) * PANEL + column % PANEL;
      _mm512_storeu_si512(place, halves(first) | _mm512_slli_epi32(second, 16));
    }
  }
}

// Pack the transpose of matrix [columns, depth].
void pack_transposed(Pair* to, const float* matrix, int64_t depth, int64_t columns) {
  alignas(64) Pair square[LANES * LANES];
  for (int64_t column = 0; column < columns; column += LANES) {
    for (int64_t pair = 0; pair < depth / 2; pair += LANES) {
      for (int64_t line = 0; line < LANES; line++) {
        const float* from = matrix + (column + line) * depth + 2 * pair;
        store(square + line * LANES, Vector(__m512(_mm512_cvtne2ps_pbh(load(from + LANES), load(from)))));
      }
      Pair* place = to + (column / PANEL * depth / 2 + pair) * PANEL + column % PANEL;
      at::vec::transpose_mxn<float, LANES, LANES>(square, LANES, place, PANEL);
    }
  }
}

// out [rows, columns] = bias + left [rows, depth] x packed
void project(Element* out, const Element* left, const Pair* packed, const float* bias, int64_t rows,
             int64_t depth, int64_t columns) {
  multiply<1>([=](int64_t row) { return reinterpret_cast<const Pair*>(left + row * depth); }, packed, rows,
              depth / 2, columns / PANEL,
              [=](int64_t, int64_t column) { return bias ? load(bias + column) : Vector(0.f); },
              [=](int64_t row, int64_t column, Vector sums) { store(out + row * columns + column, sums); });
}

// x [rows, inputs], weight [outputs, inputs], bias [outputs] or null. Both widths are multiples of PANEL.
extern "C" void forward(const Element* x, const float* weight, const float* bias, Element* out, int64_t rows,
                        int64_t inputs, int64_t outputs) {
#pragma omp parallel
  {
    Scratch packed(outputs * inputs / 2);
    pack_transposed(packed, weight, inputs, outputs);
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < rows; row += PANEL)
      project(out + row * outputs, x + row * inputs, packed, bias, std::min(PANEL, rows - row), inputs,
              outputs);
  }
}

// The rows are cut into `parts`, and each sums its weight's and bias's gradient apart, in `sums`
// [parts, outputs * inputs + outputs]. `x_grad` or `sums` may be null.
extern "C" void backward(const Element* upstream, const Element* x, const float* weight, Element* x_grad,
                         float* sums, float* weight_grad, float* bias_grad, int64_t parts, int64_t rows,
                         int64_t inputs, int64_t outputs) {
  const int64_t size = outputs * inputs, per_part = size + outputs;
#pragma omp parallel
  {
    Scratch packed(size / 2), packed_x(CHUNK / 2 * inputs), packed_upstream(CHUNK / 2 * outputs);
    if (x_grad) pack(packed, weight, outputs, inputs);
    const Pair* given = packed_upstream;
#pragma omp for schedule(static)
    for (int64_t part = 0; part < parts; part++) {
      const int64_t first = rows * part / parts, end = rows * (part + 1) / parts;
      for (int64_t row = first; row < end; row += CHUNK) {
        const int64_t count = std::min(CHUNK, end - row), pairs = (count + 1) / 2;
        if (x_grad)
          project(x_grad + row * inputs, upstream + row * outputs, packed, nullptr, count, outputs, inputs);
        if (!sums) continue;
        float* own = sums + part * per_part;
        const auto so_far = [=](int64_t at) { return row == first ? Vector(0.f) : load(own + at); };
        const auto column_of = [=](int64_t output) {
          return given + output / PANEL * pairs * PANEL + output % PANEL;
        };
        pack(packed_x, x + row * inputs, count, inputs);
        pack(packed_upstream, upstream + row * outputs, count, outputs);
        multiply<PANEL>(
            column_of, packed_x, outputs, pairs, inputs / PANEL,
            [=](int64_t output, int64_t input) { return so_far(output * inputs + input); },
            [=](int64_t output, int64_t input, Vector sum) { store(own + output * inputs + input, sum); });
        const auto ones = _mm512_cvtne2ps_pbh(Vector(1.f), Vector(1.f));
        for (int64_t output = 0; output < outputs; output += LANES) {
          Vector sum = so_far(size + output);
          for (int64_t pair = 0; pair < pairs; pair++)
            sum = _mm512_dpbf16_ps(sum, ones, __m512bh(_mm512_loadu_ps(column_of(output) + pair * PANEL)));
          store(own + size + output, sum);
        }
      }
    }
#pragma omp for schedule(static) nowait
    for (int64_t at = 0; at < (sums ? per_part : 0); at += LANES) {
      Vector sum(0.f);
      for (int64_t part = 0; part < parts; part++) sum = sum + load(sums + part * per_part + at);
      store(at < size ? weight_grad + at : bias_grad + at - size, sum);
    }
  }
}
