// A decoding step's work beside its matrix products. Each result depends on its own sentence alone.

constexpr int64_t CACHE_LINE = 16;  // floats

// Each beam's one query attends to the slots whose mask is 0.
// queries [sentences * beams, heads, depth] with rows `query_row` apart, out likewise and dense,
// memory [sentences, slots, 2, heads, depth] of keys and values, mask [sentences, mask_beams, slots].
extern "C" void attend(const float* queries, int64_t query_row, const float* memory, const float* mask,
                       int64_t mask_beams, float* out, int64_t sentences, int64_t beams, int64_t heads,
                       int64_t slots, int64_t depth) {
  const float scale = 1 / std::sqrt(float(depth));
  const int64_t room = round_up(slots, LANES), width = heads * depth, per_slot = 2 * width;
#pragma omp parallel if (sentences * beams >= LEAST_SHARED_ROWS)
  {
    Scratch all_weights(heads * room);
    std::vector<const float*> seen(slots);
#pragma omp for schedule(static)
    for (int64_t row = 0; row < sentences * beams; row++) {
      const int64_t sentence = row / beams, next = sentence + 1;
      // A batch's memory is larger than the cache. Each beam fetches its share of the next sentence's.
      for (int64_t slot = row % beams; slot < slots && next < sentences; slot += beams) {
        bool needed = false;
        for (int64_t beam = 0; beam < mask_beams; beam++)
          needed |= mask[(next * mask_beams + beam) * slots + slot] == 0;
        for (int64_t at = 0; needed && at < per_slot; at += CACHE_LINE)
          __builtin_prefetch(memory + (next * slots + slot) * per_slot + at, 0, 2);
      }
      int64_t visible = 0;
      for (int64_t slot = 0; slot < slots; slot++) {
        seen[visible] = memory + (sentence * slots + slot) * per_slot;
        visible += mask[(mask_beams == 1 ? sentence : row) * slots + slot] == 0;
      }
      const int64_t whole = round_up(visible, LANES);
      for (int64_t head = 0; head < heads; head++) {
        const float* query = queries + row * query_row + head * depth;
        float* weights = all_weights + head * room;
        if (whole) store(weights + whole - LANES, Vector(-INFINITY));
        for (int64_t i = 0; i < visible; i++) {
          Vector products(0.f);
          each_vector(depth, [&](int64_t at, int64_t count) {
            products =
                at::vec::fmadd(load(query + at, count), load(seen[i] + head * depth + at, count), products);
          });
          weights[i] = sum_of(products) * scale;
        }
      }
      for (int64_t head = 0; head < heads; head++) {  // a loop of its own, or it would wait for those stores
        float* weights = all_weights + head * room;
        const Vector share(1 / exponentiate(weights, weights, whole).total);
        each_vector(depth, [&](int64_t at, int64_t count) {
          Vector mixed(0.f);
          for (int64_t i = 0; i < visible; i++)
            mixed =
                at::vec::fmadd(Vector(weights[i]), load(seen[i] + width + head * depth + at, count), mixed);
          store(out + row * width + head * depth + at, mixed * share, count);
        });
      }
    }
  }
}

extern "C" void log_softmax(float* logits, int64_t rows, int64_t classes) {
#pragma omp parallel if (rows >= LEAST_SHARED_ROWS)
  {
    Scratch unused(classes);
#pragma omp for schedule(static)
    for (int64_t row = 0; row < rows; row++) {
      float* line = logits + row * classes;
      const Exponentials found = exponentiate<float>(unused, line, classes);
      const Vector top(found.top), rest(std::log(found.total));
      each_vector(classes, [&](int64_t at, int64_t count) {
        store(line + at, load(line + at, count) - top - rest, count);
      });
    }
  }
}

// For each sentence, the `count` highest sums of scores [sentences, beams] and log_probs [sentences, beams,
// classes], in order, with their beams and classes. Where too few are above -inf, the rest are -inf, 0 and 0.
extern "C" void likeliest(const float* log_probs, const float* scores, float* sums, int64_t* parents,
                          int64_t* tokens, int64_t sentences, int64_t beams, int64_t classes, int64_t count) {
  constexpr int64_t BLOCK = 4 * LANES;
#pragma omp parallel for schedule(static) if (sentences * beams >= LEAST_SHARED_ROWS)
  for (int64_t sentence = 0; sentence < sentences; sentence++) {
    const int64_t first = sentence * count, last = first + count - 1;
    for (int64_t place = first; place <= last; place++)
      sums[place] = -INFINITY, parents[place] = tokens[place] = 0;
    for (int64_t beam = 0; beam < beams; beam++) {
      const float* line = log_probs + (sentence * beams + beam) * classes;
      const float score = scores[sentence * beams + beam];
      for (int64_t start = 0; start < classes; start += BLOCK) {
        if (start + BLOCK <= classes) {  // nearly all blocks hold nothing that could enter
          Vector tops(-INFINITY);
          for (int64_t at = start; at < start + BLOCK; at += LANES)
            tops = Vector::blendv(tops, load(line + at), load(line + at) > tops);  // NaN is never greater
          if (max_of(tops) + score <= sums[last]) continue;
        }
        for (int64_t token = start; token < std::min(start + BLOCK, classes); token++) {
          const float sum = line[token] + score;
          if (!(sum > sums[last])) continue;
          int64_t place = last;
          for (; place > first && sums[place - 1] < sum; place--)
            sums[place] = sums[place - 1], parents[place] = parents[place - 1],
            tokens[place] = tokens[place - 1];
          sums[place] = sum, parents[place] = beam, tokens[place] = token;
        }
      }
    }
  }
}
