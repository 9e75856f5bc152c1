// The library's entry points, and all that knows of XLA.
#include "call.h"
#include "levels.h"
#include "xla/ffi/api/ffi.h"

namespace kernels {
namespace {

namespace ffi = xla::ffi;

Array describe(const ffi::AnyBuffer& buffer) {
  constexpr ffi::DataType kDtypes[] = {ffi::F32, ffi::S32, ffi::U8, ffi::PRED, ffi::BF16, ffi::F16};
  const auto* found = std::find(std::begin(kDtypes), std::end(kDtypes), buffer.element_type());
  require(found != std::end(kDtypes), "An array has the wrong dtype.");
  const auto shape = buffer.dimensions();
  return {static_cast<Dtype>(found - kDtypes), buffer.untyped_data(), shape.begin(),
          static_cast<int64_t>(shape.size())};
}

// The first setting picks the instruction set.
ffi::Error handle(ffi::ThreadPool pool, ffi::Span<const int64_t> all_settings, ffi::RemainingArgs arguments,
                  ffi::RemainingRets results) {
  try {
    Queue<int64_t> settings(all_settings.begin(), all_settings.size());
    const Level* level = find_level(settings.next());
    require(level, "This CPU lacks the instruction set that the call was compiled for.");
    std::vector<Array> arrays;
    arrays.reserve(arguments.size() + results.size());
    for (size_t i = 0; i < arguments.size(); ++i)
      arrays.push_back(describe(arguments.get<ffi::AnyBuffer>(i).value()));
    for (size_t i = 0; i < results.size(); ++i)
      arrays.push_back(describe(*results.get<ffi::AnyBuffer>(i).value()));
    const Team team(std::max<int64_t>(1, pool.num_threads()),
                    [&pool](Team::Task task) { pool.Schedule([task] { task(); }); });
    run({*level, team, settings, {arrays.data(), static_cast<int64_t>(arrays.size())}});
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "Out of memory in a CPU kernel.");
  }
}

}  // namespace

#pragma GCC visibility push(default)

// The columns in a panel at this level, or 0 if it cannot run here.
extern "C" int tpu_models_panel(int level) { return find_level(level) ? find_level(level)->panel : 0; }

// The minor version of XLA's interface in the headers of this build.
extern "C" int tpu_models_ffi_version() { return XLA_FFI_API_MINOR; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(tpu_models_call, handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<ffi::Span<const int64_t>>("settings")
                                  .RemainingArgs()
                                  .RemainingRets());

#pragma GCC visibility pop

}  // namespace kernels
