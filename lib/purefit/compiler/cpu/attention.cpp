// Masked attention and its gradient, with the scores of only a few queries in memory at a time.
//
// A block of LANES queries lies across a vector, so a softmax over keys never sums across lanes. A block
// reads only the keys from the first to the last that it may see, which skips most of a packed row.
// One thread computes a whole head, so the number of threads changes no bit.

struct Strides {
  int64_t batch, head, row;
  int64_t start(int64_t batch_index, int64_t head_index) const {
    return batch_index * batch + head_index * head;
  }
};

struct Layout {
  int64_t batches, heads, queries, keys, depth;
  Strides of_queries, of_keys, of_values;
  int64_t mask_batch, mask_query;

  // Of results and gradients, which are [batches, length, heads, depth].
  Strides joined(int64_t length) const { return {length * heads * depth, depth, heads * depth}; }
};

constexpr int64_t TILE = std::min<int64_t>(8, LANES);  // rows of a product that are summed in registers

struct Strided {
  const float* data;
  int64_t row, column;
};

// out [rows, columns] = left [rows, depth] x right [depth, columns], in whole tiles and vectors.
template <bool Adds>
C10_NOINLINE void multiply(float* out, Strided left, const float* right, int64_t rows, int64_t depth,
                           int64_t columns) {
  for (int64_t row = 0; row < rows; row += TILE) {
    for (int64_t column = 0; column < columns; column += LANES) {
      float* corner = out + row * columns + column;
      Vector sums[TILE];
#pragma GCC unroll 8
      for (int i = 0; i < TILE; i++) sums[i] = Adds ? load(corner + i * columns) : Vector(0.f);
      for (int64_t k = 0; k < depth; k++) {
        const Vector line = load(right + k * columns + column);
        const float* factors = left.data + row * left.row + k * left.column;
#pragma GCC unroll 8
        for (int i = 0; i < TILE; i++) sums[i] = at::vec::fmadd(Vector(factors[i * left.row]), line, sums[i]);
      }
#pragma GCC unroll 8
      for (int i = 0; i < TILE; i++) store(corner + i * columns, sums[i]);
    }
  }
}

template <typename To, typename From>
C10_NOINLINE void copy_rows(To* to, int64_t to_row, const From* from, int64_t from_row, int64_t rows,
                            int64_t depth) {
  for (int64_t row = 0; row < rows; row++)
    each_vector(depth, [&](int64_t at, int64_t count) {
      store(to + row * to_row + at, load(from + row * from_row + at, count), count);
    });
}

// One example's mask, by blocks of queries.
struct Sight {
  struct Span {
    int64_t first, count;
  };
  Scratch visible;  // [blocks, keys, LANES]: 1 or 0
  std::vector<Span> spans;
  int64_t batch = -1;

  explicit Sight(const Layout& layout)
      : visible(round_up(layout.queries, LANES) * layout.keys + LANES * LANES),
        spans(round_up(layout.queries, LANES) / LANES) {}

  void read(const Layout& layout, const uint8_t* mask, int64_t batch_index) {
    if (std::exchange(batch, batch_index) == batch_index) return;
    for (int64_t block = 0; block < int64_t(spans.size()); block++) {
      const int64_t lanes = std::min(LANES, layout.queries - block * LANES);
      const uint8_t* corner = mask + batch * layout.mask_batch + block * LANES * layout.mask_query;
      float* tile = visible + block * layout.keys * LANES;
      alignas(64) float square[LANES * LANES] = {};
      for (int64_t key = 0; key < layout.keys; key += LANES) {
        const int64_t count = std::min(LANES, layout.keys - key);
        for (int64_t lane = 0; lane < lanes; lane++)
          store(square + lane * LANES, load(corner + lane * layout.mask_query + key, count));
        at::vec::transpose_mxn<float, LANES, LANES>(square, LANES, tile + key * LANES, LANES);
      }
      int64_t first = layout.keys, end = 0;
      Vector seen(0.f);
      for (int64_t key = 0; key < layout.keys; key++) {
        const Vector lookers = load(tile + key * LANES);
        if (sum_of(lookers) > 0) first = std::min(first, key), end = key + 1;
        seen = at::vec::clamp_min(seen, lookers);
      }
      // A query that sees nothing weighs all keys alike.
      spans[block] = sum_of(seen) == lanes ? Span{first, end - first} : Span{0, layout.keys};
    }
  }
};

// Scores [count, LANES] become weights.
inline void softmax(float* scores, const float* visible, int64_t count, Vector scale) {
  const Vector lowest(std::numeric_limits<float>::lowest());
  Vector top = lowest;
  for (int64_t at = 0; at < count * LANES; at += LANES) {
    const Vector score = Vector::blendv(load(scores + at) * scale, lowest, load(visible + at) == Vector(0.f));
    store(scores + at, score);
    top = at::vec::maximum(top, score);
  }
  Vector total = top - top;  // NaN if a score is, which the fast exponential would hide
  for (int64_t at = 0; at < count * LANES; at += LANES) {
    const Vector weight = fast_exp(load(scores + at) - top);
    store(scores + at, weight);
    total = total + weight;
  }
  const Vector share = Vector(1.f) / total;
  for (int64_t at = 0; at < count * LANES; at += LANES) store(scores + at, load(scores + at) * share);
}

// The gradient of the weights becomes that of the unscaled scores.
inline void softmax_backward(float* grads, const float* weights, const float* visible, int64_t count,
                             Vector scale) {
  Vector mean(0.f);
  for (int64_t at = 0; at < count * LANES; at += LANES)
    mean = at::vec::fmadd(load(grads + at), load(weights + at), mean);
  for (int64_t at = 0; at < count * LANES; at += LANES)
    store(grads + at, (load(grads + at) - mean) * load(weights + at) * load(visible + at) * scale);
}

// Up to LANES rows in float32, as they are and transposed.
struct Block {
  int64_t width;
  Scratch rows, columns;

  explicit Block(int64_t width) : width(width), rows(LANES * width), columns(width * LANES) { rows.clear(); }

  void read(const Element* from, int64_t stride, int64_t count, int64_t depth) {
    if (count < LANES) rows.clear();
    copy_rows<float>(rows, width, from, stride, count, depth);
    for (int64_t at = 0; at < width; at += LANES)
      at::vec::transpose_mxn<float, LANES, LANES>(rows + at, width, columns + at * LANES, LANES);
  }
};

struct Inputs {
  const Element *queries, *keys, *values;
  const uint8_t* mask;
};

// Forward, `out` gets the result. Backward, it gets the queries' gradient, from the result's in `upstream`.
void run(const Layout& layout, Inputs inputs, Element* out, const Element* upstream, Element* key_grads,
         Element* value_grads) {
  const auto queries = inputs.queries, keys = inputs.keys, values = inputs.values;
  const bool backward = upstream != nullptr;
  const int64_t depth = layout.depth, width = round_up(depth, LANES), room = layout.keys + TILE;
  const Strides by_query = layout.joined(layout.queries), by_key = layout.joined(layout.keys);
  const Vector scale(1 / std::sqrt(float(depth)));
#pragma omp parallel
  {
    Sight sight(layout);
    Block asked(width), given(width);
    Scratch head_keys(room * width), head_values(room * width), key_sums(room * width),
        value_sums(room * width);
    Scratch weights(room * LANES), score_grads(room * LANES), result(LANES * width);
    head_keys.clear(), head_values.clear();  // for what lies past the last key and the depth
#pragma omp for schedule(static)
    for (int64_t job = 0; job < layout.batches * layout.heads; job++) {
      const int64_t batch = job / layout.heads, head = job % layout.heads;
      sight.read(layout, inputs.mask, batch);
      copy_rows<float>(head_keys, width, keys + layout.of_keys.start(batch, head), layout.of_keys.row,
                       layout.keys, depth);
      copy_rows<float>(head_values, width, values + layout.of_values.start(batch, head), layout.of_values.row,
                       layout.keys, depth);
      if (backward) key_sums.clear(), value_sums.clear();

      for (int64_t query = 0; query < layout.queries; query += LANES) {
        const auto [first, count] = sight.spans[query / LANES];
        const int64_t lanes = std::min(LANES, layout.queries - query), tiled = round_up(count, TILE);
        const int64_t place = by_query.start(batch, head) + query * by_query.row;
        const float* visible = sight.visible + query * layout.keys + first * LANES;
        const float *seen_keys = head_keys + first * width, *seen_values = head_values + first * width;

        const Strides& strides = layout.of_queries;
        asked.read(queries + strides.start(batch, head) + query * strides.row, strides.row, lanes, depth);
        multiply<false>(weights, {seen_keys, width, 1}, asked.columns, tiled, depth, LANES);
        softmax(weights, visible, count, scale);
        if (!backward) {
          multiply<false>(result, {weights, 1, LANES}, seen_values, LANES, count, width);
        } else {
          given.read(upstream + place, by_query.row, lanes, depth);
          multiply<false>(score_grads, {seen_values, width, 1}, given.columns, tiled, depth, LANES);
          softmax_backward(score_grads, weights, visible, count, scale);
          for (int64_t spare = count; spare < tiled; spare++) {  // these rows would add to keys past the span
            store(weights + spare * LANES, Vector(0.f));
            store(score_grads + spare * LANES, Vector(0.f));
          }
          multiply<false>(result, {score_grads, 1, LANES}, seen_keys, LANES, count, width);
          multiply<true>(key_sums + first * width, {score_grads, LANES, 1}, asked.rows, tiled, lanes, width);
          multiply<true>(value_sums + first * width, {weights, LANES, 1}, given.rows, tiled, lanes, width);
        }
        copy_rows<Element, float>(out + place, by_query.row, result, width, lanes, depth);
      }
      if (backward) {
        const int64_t place = by_key.start(batch, head);
        copy_rows<Element, float>(key_grads + place, by_key.row, key_sums, width, layout.keys, depth);
        copy_rows<Element, float>(value_grads + place, by_key.row, value_sums, width, layout.keys, depth);
      }
    }
  }
}

extern "C" void forward(const Element* queries, const Element* keys, const Element* values,
                        const uint8_t* mask, const Layout* layout, Element* out) {
  run(*layout, {queries, keys, values, mask}, out, nullptr, nullptr, nullptr);
}

extern "C" void backward(const Element* queries, const Element* keys, const Element* values,
                         const uint8_t* mask, const Layout* layout, const Element* upstream,
                         Element* query_grads, Element* key_grads, Element* value_grads) {
  run(*layout, {queries, keys, values, mask}, query_grads, upstream, key_grads, value_grads);
}
