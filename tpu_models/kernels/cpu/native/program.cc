// Reads the two calls that program.py writes: a list of instructions for rows, and a list of other calls.
#include "call.h"

namespace kernels {
namespace {

enum Place { kTemporary = -1, kConstant = -2 };

Type number_type(Dtype dtype) {
  constexpr Type kTypes[] = {Type::kF32, Type::kNone, Type::kNone, Type::kInt8, Type::kBF16, Type::kF16};
  return kTypes[static_cast<int>(dtype)];
}

// A constant is the bits of a float32. Any other operand is an offset and three strides.
Operand parse_operand(Call& call, const Rowwise& step, int64_t outer, int64_t inner, Type& type) {
  const int64_t place = call.settings.next();
  type = Type::kF32;
  if (place == kConstant)
    return {reinterpret_cast<uint8_t*>(const_cast<int64_t*>(call.settings.take(1))), 0, 0, 0, 0};
  const int64_t* s = call.settings.take(4);
  Operand operand = {nullptr, s[0], s[1], s[2], s[3]};
  int64_t count = step.temporaries;
  if (place != kTemporary) {
    const Array& array = call.arrays[place];
    operand.data = static_cast<uint8_t*>(array.data);
    type = number_type(array.dtype);
    count = array.count();
  }
  const int64_t last = s[0] + (step.rows - 1) * s[1] + (outer - 1) * s[2] + (inner - 1) * s[3];
  require((s[0] | s[1] | s[2] | s[3]) >= 0 && last < count && type != Type::kNone,
          "An operand does not fit its array.");
  return operand;
}

}  // namespace

// The rows, the temporaries and the count of instructions. Each is its `Op`, two sizes, a result and
// operands.
void run_rowwise(Call& call) {
  Rowwise step = {call.settings.next(), call.settings.next(), {}};
  step.instructions.resize(call.settings.next());
  for (Instruction& instruction : step.instructions) {
    const int64_t* s = call.settings.take(3);
    require(s[0] >= 0 && s[0] <= static_cast<int>(Op::kSelect) && s[1] > 0 && s[2] > 0,
            "An instruction is invalid.");
    const Op op = instruction.op = static_cast<Op>(s[0]);
    const int64_t outer = instruction.outer = s[1], inner = instruction.inner = s[2];
    instruction.result = parse_operand(call, step, outer, op == Op::kSum ? 1 : inner, instruction.source);
    require(instruction.source == Type::kF32 && (op <= Op::kSum || instruction.result.inner == 1),
            "A result is not a run of floats.");
    for (int i = 0; i < arity(op); ++i) {
      const int64_t stride =
          (instruction.operands[i] = parse_operand(call, step, outer, inner, instruction.source)).inner;
      require(op == Op::kCopy ||
                  (instruction.source == Type::kF32 && (stride == 1 || (stride == 0 && op != Op::kSum))),
              "An operand is not a run of floats.");
    }
  }
  call.level.rowwise(call.team, step);
}

// Each call is a count of settings, those, and a count of arrays. Each array is a part of one of the
// program's: that one's index, an offset, a rank and a shape.
void run_program(Call& call) {
  std::vector<Array> parts;
  parts.reserve(16);
  while (call.settings.left()) {
    const int64_t count = call.settings.next();
    const Queue<int64_t> settings(call.settings.take(count), count);
    parts.resize(call.settings.next());
    for (Array& part : parts) {
      const int64_t* s = call.settings.take(3);
      const Array& whole = call.arrays[s[0]];
      part = {whole.dtype, static_cast<uint8_t*>(whole.data) + s[1] * bytes(whole.dtype),
              call.settings.take(s[2]), s[2]};
      require(s[1] >= 0 && s[1] + part.count() <= whole.count(), "A part lies outside its array.");
    }
    run({call.level, call.team, settings, {parts.data(), static_cast<int64_t>(parts.size())}});
  }
}

}  // namespace kernels
