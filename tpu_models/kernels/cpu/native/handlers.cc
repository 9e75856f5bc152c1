// From calls to the kernels' own arguments. Every size and index is checked before a kernel relies on it.
#include "call.h"

namespace kernels {
namespace {

Type type(int64_t code, std::initializer_list<Type> allowed) {
  const auto matches = [=](Type type) { return static_cast<int64_t>(type) == code; };
  require(std::any_of(allowed.begin(), allowed.end(), matches), "A number type is not supported.");
  return static_cast<Type>(code);
}

Layout parse_layout(Call& call) {
  using T = Type;
  const int64_t* s = call.settings.take(8);
  const Layout layout = {type(s[0], {T::kF32, T::kBF16, T::kF16, T::kFP8, T::kInt8, T::kInt4, T::kFP4}),
                         type(s[1], {T::kF32, T::kBF16, T::kF16, T::kExponent, T::kNone}),
                         s[2] != 0,
                         s[3],
                         s[4],
                         s[5],
                         type(s[6], {T::kInt8, T::kFP8, T::kNone}),
                         s[7]};
  require(layout.inputs > 0 && layout.block > 0 && layout.block <= kChunk && layout.group_chunks > 0 &&
              (bits(layout.codes) > 8) == (layout.scales == T::kNone),
          "The layout is inconsistent.");
  const int64_t group = layout.rounding_group;
  require(group == layout.inputs || (group > 0 && layout.inputs % group == 0 && group % layout.block == 0),
          "The activations' groups do not fit the layout.");
  return layout;
}

// A packed weight holds the codes of all its matrices, then their scales.
Matrix matrix(const Level& level, const Layout& layout, const ByteArray& weight, int64_t outputs,
              int64_t index = 0, int64_t count = 1) {
  const int64_t panels = ceil_div(outputs, level.panel);
  const int64_t codes = panels * layout.code_bytes(level.panel),
                scales = panels * layout.scale_bytes(level.panel);
  require(weight.has_shape({count * (codes + scales)}), "A packed weight does not fit its layout.");
  return {weight.values + index * codes, weight.values + count * codes + index * scales, outputs};
}

Product product(const Layout& layout, const FloatArray& x, const FloatArray& y) {
  require(x.has_shape({y.size(0), layout.inputs}) && y.rank == 2, "The input does not fit the weight.");
  return {{nullptr, nullptr, y.size(1)}, 0, y.size(0), y.values};
}

// The input, some weights, and a result for each.
void run_matmuls(Call& call) {
  const Layout layout = parse_layout(call);
  const FloatArray x = call.arrays.next();
  const size_t count = call.arrays.left() / 2;
  std::vector<Product> products(count);
  for (size_t i = 0; i < count; ++i) {
    products[i] = product(layout, x, call.arrays[count + i]);
    products[i].matrix = matrix(call.level, layout, call.arrays[i], products[i].matrix.outputs);
  }
  call.level.matmul(call.team, layout, x.values, products);
}

void run_grouped_matmul(Call& call) {
  const Layout layout = parse_layout(call);
  const FloatArray x = call.arrays.next();
  const IntArray sizes = call.arrays.next();
  const ByteArray weight = call.arrays.next();
  const Product all = product(layout, x, call.arrays.next());
  const int64_t groups = sizes.count(), outputs = all.matrix.outputs;
  std::vector<Product> products;
  int64_t first = 0;
  for (int64_t g = 0; g < groups; ++g) {
    const int64_t rows = sizes.values[g];
    require(rows >= 0 && first + rows <= all.rows, "The group sizes are negative or exceed the rows.");
    if (rows)
      products.push_back({matrix(call.level, layout, weight, outputs, g, groups), first, rows, all.y});
    first += rows;
  }
  std::fill(all.y + first * outputs, all.y + all.rows * outputs, 0.0f);
  call.level.matmul(call.team, layout, x.values, products);
}

void run_rows(Call& call) {
  const Layout layout = parse_layout(call);
  const int64_t outputs = call.settings.next();
  const IntArray ids = call.arrays.next();
  const Matrix table = matrix(call.level, layout, call.arrays.next(), outputs);
  const FloatArray y = call.arrays.next();
  const int64_t count = ids.count();
  require(y.has_shape({count, layout.inputs}), "The result does not fit the weight.");
  require(std::all_of(ids.values, ids.values + count, [=](int32_t i) { return i >= 0 && i < outputs; }),
          "A token id is outside the embedding.");
  call.team.for_each(
      count, [&](int64_t i) { call.level.row(layout, table, ids.values[i], y.values + i * layout.inputs); });
}

void check_starts(const IntArray& starts, int64_t count, int64_t tokens) {
  const int32_t* start = starts.values;
  require(start[0] == 0 && std::is_sorted(start, start + count + 1) && start[count] <= tokens,
          "The starts must rise from 0 and stay within the step's rows.");
}

std::vector<Sequence> parse_sequences(const Attention& step, int64_t tokens, const IntArray& starts,
                                      const IntArray& lengths, const IntArray& table) {
  const int64_t count = table.size(0), width = table.size(1), page_size = step.pool.page_size;
  require(starts.has_shape({count + 1}) && lengths.has_shape({count}) && table.has_shape({count, width}),
          "The starts, lengths and page table disagree on the number of sequences.");
  check_starts(starts, count, tokens);
  const int32_t* start = starts.values;
  std::vector<Sequence> sequences;
  for (int64_t s = 0; s < count; ++s) {
    const Sequence one = {start[s], start[s + 1] - start[s], lengths.values[s], table.values + s * width};
    if (one.tokens == 0) continue;
    require(one.length >= one.tokens && one.length <= width * page_size,
            "A sequence is shorter than its rows or longer than its page table.");
    require(std::all_of(one.table + step.reach.first(one.length - one.tokens) / page_size,
                        one.table + ceil_div(one.length, page_size),
                        [&](int32_t page) { return page >= 0 && page < step.pool.pages; }),
            "A page id is outside the pool.");
    for (int64_t t = 0, last = 0; step.ahead && t < one.tokens; ++t) {
      const int64_t own = t + step.ahead[one.start + t];
      require(own >= std::max(t, last) && own < one.tokens, "A row sees beyond its step or its successor.");
      last = own;
    }
    sequences.push_back(one);
  }
  return sequences;
}

// After the page table come, each where there is one: how far rows see ahead, the values, and the sinks.
void run_attend(Call& call) {
  using T = Type;
  const int64_t* s = call.settings.take(6);
  const bool latent = s[2], sees_ahead = s[5];
  require(s[1] > 0 && s[3] >= Reach::kFull && s[3] <= Reach::kChunked && s[4] > 0,
          "The attention settings are invalid.");
  Queue<Array>& arrays = call.arrays;
  const ByteArray pages = arrays.next(), updated = arrays[arrays.left() - 1];
  const FloatArray q = arrays.next(), k = arrays.next(), out = arrays[arrays.left() - 2];
  const IntArray starts = arrays.next(), lengths = arrays.next(), table = arrays.next();
  const int64_t tokens = q.size(0), heads = q.size(1);
  const Pool pool = {type(s[0], {T::kF32, T::kBF16, T::kF16, T::kFP8, T::kInt8}),
                     pages.size(0),
                     s[1],
                     k.size(1),
                     k.size(2),
                     out.size(2),
                     latent,
                     updated.values};
  require(pages.values == pool.data, "The pool must be updated in place.");
  require(pages.has_shape({pool.pages, pool.heads, pool.page_units(), pool.unit_bytes()}),
          "The pool does not fit the keys.");
  require(q.has_shape({tokens, heads, pool.dim}) && k.has_shape({tokens, pool.heads, pool.dim}) &&
              out.has_shape({tokens, heads, pool.value_dim}) && pool.heads > 0 && heads % pool.heads == 0 &&
              (latent ? pool.value_dim <= pool.dim : pool.value_dim == pool.dim),
          "The queries do not fit the keys.");

  const Reach reach = {static_cast<Reach::Kind>(s[3]), s[4]};
  Attention step = {q.values, k.values,          nullptr, nullptr, out.values,
                    heads,    call.next_float(), reach,   pool,    {}};
  step.softcap = call.next_float();
  if (sees_ahead) {
    const IntArray ahead = arrays.next();
    require(ahead.has_shape({tokens}), "Each row must say how far ahead it sees.");
    step.ahead = ahead.values;
  }
  if (!latent) {
    const FloatArray v = arrays.next();
    require(v.has_shape({tokens, pool.heads, pool.dim}), "The values do not fit the keys.");
    step.v = v.values;
  }
  if (arrays.left() > 2) {
    const FloatArray sinks = arrays.next();
    require(sinks.has_shape({heads}), "There must be one sink for each query head.");
    step.sinks = sinks.values;
  }
  step.sequences = parse_sequences(step, tokens, starts, lengths, table);
  const int64_t used = starts.values[table.size(0)];
  std::fill(step.out + used * heads * pool.value_dim, step.out + out.count(), 0.0f);
  call.level.attend(call.team, step);
}

void run_delta(Call& call) {
  Queue<Array>& arrays = call.arrays;
  const FloatArray history = arrays.next(), memory = arrays.next(), x = arrays.next(),
                   weights = arrays.next();
  const FloatArray decays = arrays.next(), shares = arrays.next();
  const IntArray starts = arrays.next(), lengths = arrays.next(), sources = arrays.next(),
                 keeps = arrays.next();
  const FloatArray out = arrays.next(), new_history = arrays.next(), new_memory = arrays.next();
  Delta step = {memory.size(1),     memory.size(2),
                memory.size(3),     memory.size(4),
                weights.size(1),    x.values,
                weights.values,     decays.values,
                shares.values,      keeps.values,
                new_history.values, new_memory.values,
                out.values,         {}};
  const int64_t tokens = x.size(0), states = memory.size(0), count = lengths.size(0), heads = step.heads;
  require(history.values == step.history && memory.values == step.memory,
          "The states must be updated in place.");
  require(memory.has_shape({states, heads, step.group, step.key_dim, step.value_dim}) &&
              history.has_shape({states, heads, step.taps - 1, step.channels()}) &&
              weights.has_shape({heads, step.taps, step.channels()}) &&
              x.has_shape({tokens, heads, step.channels()}) &&
              decays.has_shape({tokens, heads, step.group}) &&
              shares.has_shape({tokens, heads, step.group}) &&
              out.has_shape({tokens, heads, step.group * step.value_dim}),
          "The inputs do not fit the states.");
  require(starts.has_shape({count + 1}) && lengths.has_shape({count}) && sources.has_shape({count}) &&
              keeps.has_shape({tokens}),
          "The batch's arrays disagree on the number of sequences or rows.");
  check_starts(starts, count, tokens);
  const int32_t *start = starts.values, *source = sources.values;
  const auto exists = [=](int32_t state) { return state >= 0 && state < states; };
  require(std::all_of(source, source + count, exists) && std::all_of(step.keeps, step.keeps + tokens, exists),
          "A state id is outside the pool.");
  for (int64_t s = 0; s < count; ++s) {
    const int64_t rows = start[s + 1] - start[s];
    if (rows) step.sequences.push_back({start[s], rows, source[s], lengths.values[s] == rows});
  }
  std::fill(step.out + start[count] * heads * out.size(2), step.out + out.count(), 0.0f);
  call.level.delta(call.team, step);
}

}  // namespace

void run(Call call) {
  constexpr void (*kHandlers[])(Call&) = {run_matmuls, run_grouped_matmul, run_rows,   run_attend,
                                          run_delta,   run_rowwise,        run_program};
  const uint64_t kernel = call.settings.next();
  require(kernel < std::size(kHandlers), "There is no such kernel.");
  kHandlers[kernel](call);
}

}  // namespace kernels
