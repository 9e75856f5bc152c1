// The library's entry points. Handlers check every size and index before a kernel relies on it.
#include <cstring>
#include <stdexcept>

#include "levels.h"
#include "xla/ffi/api/ffi.h"

namespace kernels {
namespace {

namespace ffi = xla::ffi;
using Bytes = ffi::Buffer<ffi::U8>;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Settings = ffi::Span<const int64_t>;

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

template <class Buffer>
bool has_shape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto actual = buffer.dimensions();
  return std::equal(actual.begin(), actual.end(), shape.begin(), shape.end());
}

template <class Buffer>
int64_t size(const Buffer& buffer, size_t axis) {
  require(axis < buffer.dimensions().size(), "An array has too few axes.");
  return buffer.dimensions()[axis];
}

template <class T>
T value(ffi::ErrorOr<T> result) {
  require(result.has_value(), "An array is missing or has the wrong dtype.");
  return result.value();
}

Type type(int64_t code, std::initializer_list<Type> allowed) {
  const auto matches = [=](Type type) { return static_cast<int64_t>(type) == code; };
  require(std::any_of(allowed.begin(), allowed.end(), matches), "A number type is not supported.");
  return static_cast<Type>(code);
}

// The first setting of every call picks the instruction set.
template <class Body>
ffi::Error guarded(ffi::ThreadPool pool, Settings settings, const Body& body) {
  try {
    const Level* level = settings.size() ? find_level(settings[0]) : nullptr;
    require(level, "This CPU lacks the instruction set that the call was compiled for.");
    const auto start = [&pool](Team::Task task) { pool.Schedule([task] { task(); }); };
    body(*level, Team(std::max<int64_t>(1, pool.num_threads()), start));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "Out of memory in a CPU kernel.");
  }
}

Layout parse_layout(Settings s) {
  using T = Type;
  require(s.size() == 9, "A layout has nine settings.");
  const Layout layout = {type(s[1], {T::kF32, T::kBF16, T::kF16, T::kFP8, T::kInt8, T::kInt4, T::kFP4}),
                         type(s[2], {T::kF32, T::kBF16, T::kF16, T::kExponent, T::kNone}),
                         s[3] != 0,
                         s[4],
                         s[5],
                         s[6],
                         type(s[7], {T::kInt8, T::kFP8, T::kNone}),
                         s[8]};
  require(layout.inputs > 0 && layout.block > 0 && layout.block <= kChunk && layout.group_chunks > 0 &&
              (bits(layout.codes) > 8) == (layout.scales == T::kNone),
          "The layout is inconsistent.");
  const int64_t group = layout.rounding_group;
  require(group == layout.inputs || (group > 0 && layout.inputs % group == 0 && group % layout.block == 0),
          "The activations' groups do not fit the layout.");
  return layout;
}

// A packed weight holds the codes of all its matrices, then their scales.
Matrix matrix(const Level& level, const Layout& layout, const Bytes& weight, int64_t outputs,
              int64_t index = 0, int64_t count = 1) {
  const int64_t panels = ceil_div(outputs, level.panel);
  const int64_t codes = panels * layout.code_bytes(level.panel),
                scales = panels * layout.scale_bytes(level.panel);
  require(has_shape(weight, {count * (codes + scales)}), "A packed weight does not fit its layout.");
  return {weight.typed_data() + index * codes, weight.typed_data() + count * codes + index * scales, outputs};
}

Product product(const Layout& layout, const Floats& x, const Floats& y) {
  require(has_shape(x, {size(y, 0), layout.inputs}) && y.dimensions().size() == 2,
          "The input does not fit the weight.");
  return {{nullptr, nullptr, size(y, 1)}, 0, size(y, 0), y.typed_data()};
}

ffi::Error matmuls(ffi::ThreadPool pool, Settings settings, Floats x, ffi::RemainingArgs weights,
                   ffi::RemainingRets results) {
  return guarded(pool, settings, [&](const Level& level, const Team& team) {
    const Layout layout = parse_layout(settings);
    std::vector<Product> products(results.size());
    for (size_t i = 0; i < products.size(); ++i) {
      products[i] = product(layout, x, *value(results.get<Floats>(i)));
      products[i].matrix = matrix(level, layout, value(weights.get<Bytes>(i)), products[i].matrix.outputs);
    }
    level.matmul(team, layout, x.typed_data(), products);
  });
}

ffi::Error grouped_matmul(ffi::ThreadPool pool, Settings settings, Floats x, Ints sizes, Bytes weight,
                          ffi::Result<Floats> y) {
  return guarded(pool, settings, [&](const Level& level, const Team& team) {
    const Layout layout = parse_layout(settings);

    const Product all = product(layout, x, *y);
    const int64_t groups = sizes.element_count(), outputs = all.matrix.outputs;
    std::vector<Product> products;
    int64_t first = 0;
    for (int64_t g = 0; g < groups; ++g) {
      const int64_t rows = sizes.typed_data()[g];
      require(rows >= 0 && first + rows <= all.rows, "The group sizes are negative or exceed the rows.");
      if (rows) products.push_back({matrix(level, layout, weight, outputs, g, groups), first, rows, all.y});
      first += rows;
    }
    std::fill(all.y + first * outputs, all.y + all.rows * outputs, 0.0f);
    level.matmul(team, layout, x.typed_data(), products);
  });
}

ffi::Error rows(ffi::ThreadPool pool, Settings settings, int64_t outputs, Ints ids, Bytes weight,
                ffi::Result<Floats> y) {
  return guarded(pool, settings, [&](const Level& level, const Team& team) {
    const Layout layout = parse_layout(settings);
    const Matrix table = matrix(level, layout, weight, outputs);
    const int64_t count = ids.element_count();
    const int32_t* id = ids.typed_data();
    require(has_shape(*y, {count, layout.inputs}), "The result does not fit the weight.");
    require(std::all_of(id, id + count, [=](int32_t i) { return i >= 0 && i < outputs; }),
            "A token id is outside the embedding.");
    team.for_each(count,
                  [&](int64_t i) { level.row(layout, table, id[i], y->typed_data() + i * layout.inputs); });
  });
}

std::vector<Sequence> parse_sequences(const Attention& step, int64_t tokens, const Ints& starts,
                                      const Ints& lengths, const Ints& table) {
  const int64_t count = size(table, 0), width = size(table, 1), page_size = step.pool.page_size;
  require(has_shape(starts, {count + 1}) && has_shape(lengths, {count}) && has_shape(table, {count, width}),
          "The starts, lengths and page table disagree on the number of sequences.");
  const int32_t* start = starts.typed_data();
  require(start[0] == 0 && std::is_sorted(start, start + count + 1) && start[count] <= tokens,
          "The starts must rise from 0 and stay within the step's rows.");
  std::vector<Sequence> sequences;
  for (int64_t s = 0; s < count; ++s) {
    const Sequence one = {start[s], start[s + 1] - start[s], lengths.typed_data()[s],
                          table.typed_data() + s * width};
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

// The remaining arrays, each where there is one: how far rows see ahead, the values, and the sinks.
ffi::Error attend(ffi::ThreadPool threads, Settings s, float scale, Bytes pages, Floats q, Floats k,
                  Ints starts, Ints lengths, Ints table, ffi::RemainingArgs rest, ffi::Result<Floats> out,
                  ffi::Result<Bytes> updated) {
  return guarded(threads, s, [&](const Level& level, const Team& team) {
    using T = Type;
    const bool extended = s.size() == 8;  // By a soft cap's bits, and whether rows see ahead.
    require((s.size() == 6 || extended) && s[2] > 0 && s[4] >= Reach::kFull && s[4] <= Reach::kChunked &&
                s[5] > 0,
            "The attention settings are invalid.");
    const int64_t tokens = size(q, 0), heads = size(q, 1);
    const Pool pool = {type(s[1], {T::kF32, T::kBF16, T::kF16, T::kFP8, T::kInt8}),
                       size(pages, 0),
                       s[2],
                       size(k, 1),
                       size(k, 2),
                       size(*out, 2),
                       s[3] != 0,
                       updated->typed_data()};
    require(pages.typed_data() == pool.data, "The pool must be updated in place.");
    require(has_shape(pages, {pool.pages, pool.heads, pool.page_units(), pool.unit_bytes()}),
            "The pool does not fit the keys.");
    require(has_shape(q, {tokens, heads, pool.dim}) && has_shape(k, {tokens, pool.heads, pool.dim}) &&
                has_shape(*out, {tokens, heads, pool.value_dim}) && pool.heads > 0 &&
                heads % pool.heads == 0 &&
                (pool.latent ? pool.value_dim <= pool.dim : pool.value_dim == pool.dim),
            "The queries do not fit the keys.");

    Attention step = {q.typed_data(),
                      k.typed_data(),
                      nullptr,
                      nullptr,
                      out->typed_data(),
                      heads,
                      scale,
                      {static_cast<Reach::Kind>(s[4]), s[5]},
                      pool,
                      {}};
    size_t next = 0;
    if (extended) {
      const int32_t bits = s[6];
      std::memcpy(&step.softcap, &bits, sizeof bits);
    }
    if (extended && s[7]) {
      const Ints ahead = value(rest.get<Ints>(next++));
      require(has_shape(ahead, {tokens}), "Each row must say how far ahead it sees.");
      step.ahead = ahead.typed_data();
    }
    if (!pool.latent) {
      const Floats v = value(rest.get<Floats>(next++));
      require(has_shape(v, {tokens, pool.heads, pool.dim}), "The values do not fit the keys.");
      step.v = v.typed_data();
    }
    if (next < rest.size()) {
      const Floats sinks = value(rest.get<Floats>(next));
      require(has_shape(sinks, {heads}), "There must be one sink for each query head.");
      step.sinks = sinks.typed_data();
    }
    step.sequences = parse_sequences(step, tokens, starts, lengths, table);
    const int64_t used = starts.typed_data()[size(table, 0)];
    std::fill(step.out + used * heads * pool.value_dim, step.out + out->element_count(), 0.0f);
    level.attend(team, step);
  });
}

ffi::Error delta(ffi::ThreadPool threads, Settings settings, Floats history, Floats memory, Floats x,
                 Floats weights, Floats decays, Floats shares, Ints starts, Ints lengths, Ints sources,
                 Ints keeps, ffi::Result<Floats> out, ffi::Result<Floats> new_history,
                 ffi::Result<Floats> new_memory) {
  return guarded(threads, settings, [&](const Level& level, const Team& team) {
    Delta step = {size(memory, 1),           size(memory, 2),
                  size(memory, 3),           size(memory, 4),
                  size(weights, 1),          x.typed_data(),
                  weights.typed_data(),      decays.typed_data(),
                  shares.typed_data(),       keeps.typed_data(),
                  new_history->typed_data(), new_memory->typed_data(),
                  out->typed_data(),         {}};
    const int64_t tokens = size(x, 0), states = size(memory, 0), count = size(lengths, 0), heads = step.heads;
    require(history.typed_data() == step.history && memory.typed_data() == step.memory,
            "The states must be updated in place.");
    require(has_shape(memory, {states, heads, step.group, step.key_dim, step.value_dim}) &&
                has_shape(history, {states, heads, step.taps - 1, step.channels()}) &&
                has_shape(weights, {heads, step.taps, step.channels()}) &&
                has_shape(x, {tokens, heads, step.channels()}) &&
                has_shape(decays, {tokens, heads, step.group}) &&
                has_shape(shares, {tokens, heads, step.group}) &&
                has_shape(*out, {tokens, heads, step.group * step.value_dim}),
            "The inputs do not fit the states.");
    require(has_shape(starts, {count + 1}) && has_shape(lengths, {count}) && has_shape(sources, {count}) &&
                has_shape(keeps, {tokens}),
            "The batch's arrays disagree on the number of sequences or rows.");
    const int32_t *start = starts.typed_data(), *source = sources.typed_data();
    require(start[0] == 0 && std::is_sorted(start, start + count + 1) && start[count] <= tokens,
            "The starts must rise from 0 and stay within the step's rows.");
    const auto exists = [=](int32_t state) { return state >= 0 && state < states; };
    require(
        std::all_of(source, source + count, exists) && std::all_of(step.keeps, step.keeps + tokens, exists),
        "A state id is outside the pool.");
    for (int64_t s = 0; s < count; ++s) {
      const int64_t rows = start[s + 1] - start[s];
      if (rows) step.sequences.push_back({start[s], rows, source[s], lengths.typed_data()[s] == rows});
    }
    std::fill(step.out + start[count] * heads * size(*out, 2), step.out + out->element_count(), 0.0f);
    level.delta(team, step);
  });
}

auto bind() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<Settings>("settings"); }

}  // namespace

#pragma GCC visibility push(default)

// The columns in a panel at this level, or 0 if it cannot run here.
extern "C" int tpu_models_panel(int level) { return find_level(level) ? find_level(level)->panel : 0; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(tpu_models_matmuls, matmuls,
                              bind().Arg<Floats>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tpu_models_grouped_matmul, grouped_matmul,
                              bind().Arg<Floats>().Arg<Ints>().Arg<Bytes>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tpu_models_rows, rows,
                              bind().Attr<int64_t>("outputs").Arg<Ints>().Arg<Bytes>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tpu_models_attend, attend,
                              bind()
                                  .Attr<float>("scale")
                                  .Arg<Bytes>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .RemainingArgs()
                                  .Ret<Floats>()
                                  .Ret<Bytes>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tpu_models_delta, delta,
                              bind()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .Ret<Floats>()
                                  .Ret<Floats>()
                                  .Ret<Floats>());

#pragma GCC visibility pop

}  // namespace kernels
