"""What llvm-mca predicts for the matmuls' inner loops on other CPUs, in multiply-adds a cycle.

`python benchmarks/inner_loops.py` needs g++, aarch64-linux-gnu-g++ and an llvm-mca that knows these CPUs.
That assumes that every load hits the first cache. In brackets is the share of the rate that it predicts for
the multiplies alone.
"""

import re
import subprocess

from tpu_models.kernels.cpu import build

X86 = ["g++", *build._AVX512, "-DVECTOR_BYTES=64"]
ARM = ["aarch64-linux-gnu-g++", "-DVECTOR_BYTES=16"]
TILE = "multiply_tile<{0}, {0}::Dot::kRows, 1>(layout, tile)"
UNIT = "MatrixUnit<{}>().multiply(4, 1, layout, tile)"
INTEGERS = TILE.format("Format<ByteDot, 1>")
CPUS = {  # The compiler, and the loops for many rows of bfloat16 and of integers.
    "znver4": (X86, TILE.format("Bf16Pairs"), INTEGERS),
    "neoverse-n1": ([*ARM, *build._NEON], TILE.format("Bf16"), INTEGERS),
    "neoverse-v2": (
        [*ARM, *build._I8MM],
        UNIT.format("Bf16Dot"),
        UNIT.format("ByteDot"),
    ),
}
PRODUCTS = {"vdpbf16ps": 32, "vpdpbusd": 64, "bfmmla": 16, "smmla": 32, "sdot": 16, "fmla": 4}
SOURCE = """
#define noinline hot  // Inlined, a tile knows the layout and loses its other branches.
#include "panels.h"
using namespace kernels;
using namespace kernels::LEVEL;
__attribute__((flatten)) void run(Tile tile) {
  constexpr Layout layout = {Type::kInt8, Type::kBF16, false, 4096, 32, 1, Type::kInt8, 32};
  tile.ahead_step = 0;
  %s;
}
"""


def output(command: list[str], text: str) -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def inner_loop(assembly: str) -> tuple[list[str], str]:
    """The shortest loop that multiplies, and its instruction. Beside others, an `fmla` only scales."""
    lines = [line for line in assembly.splitlines() if not re.match(r"\s+\.|#", line)]
    name = next(name for name in PRODUCTS if name in assembly)
    loops = [
        lines[lines.index(f"{jump[1]}:") : end + 1]
        for end, line in enumerate(lines)
        if (jump := re.search(r"\s(\.L\d+)$", line)) and f"{jump[1]}:" in lines[:end]
    ]
    return min((loop for loop in loops if name in "".join(loop)), key=len), name


def cycles(lines: list[str], cpu: str) -> float:
    triple = "x86_64" if CPUS[cpu][0] is X86 else "aarch64"
    report = output(["llvm-mca", f"-mtriple={triple}", f"-mcpu={cpu}", "-iterations=100"], "\n".join(lines))
    return int(report.partition("Total Cycles:")[2].split()[0]) / 100


def main() -> None:
    print("| CPU | bfloat16 | Integers |\n| --- | --- | --- |")
    for cpu, (compiler, *calls) in CPUS.items():
        rates = []
        for call in calls:
            flags = [*build._FLAGS, "-DLEVEL=level", f"-I{build.SOURCES}", "-S", "-xc++", "-", "-o", "-"]
            loop, name = inner_loop(output([*compiler, *flags], SOURCE % call))
            multiplies = [line for line in loop if name in line]
            taken = cycles(loop, cpu)
            rate = len(multiplies) * PRODUCTS[name] / taken
            rates.append(f"{rate:.0f} ({cycles(multiplies, cpu) / taken:.0%})")
        print(f"| {cpu} | {' | '.join(rates)} |")


if __name__ == "__main__":
    main()
