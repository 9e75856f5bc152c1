// Runs the kernels without XLA, for calls that remote_kernels.py writes to standard input as 64-bit integers.
#include <cstdio>
#include <string>
#include <thread>

#include "call.h"
#include "levels.h"

using namespace kernels;

std::vector<int64_t> read_list() {
  int64_t count;
  if (!std::fread(&count, 8, 1, stdin)) std::_Exit(0);
  std::vector<int64_t> list(count);
  std::fread(list.data(), 8, count, stdin);
  return list;
}

int main() {
  for (int level = 0; level < 16; ++level) std::putchar(find_level(level) ? find_level(level)->panel : 0);
  const Team team(2, [](Team::Task task) { std::thread(task).detach(); });
  while (std::fflush(stdout) == 0) {
    const auto settings = read_list(), dtypes = read_list(), owners = read_list();
    std::vector<std::vector<int64_t>> shapes, memories;
    std::vector<Array> arrays;
    for (size_t i = 0; i < dtypes.size(); ++i) {
      const auto& shape = shapes.emplace_back(read_list());
      memories.push_back(read_list());
      arrays.push_back({Dtype(dtypes[i]), memories[owners[i]].data(), shape.data(), int64_t(shape.size())});
    }
    std::string problem;
    try {
      const Queue<int64_t> rest(settings.data() + 1, settings.size() - 1);
      run({*find_level(settings[0]), team, rest, {arrays.data(), int64_t(arrays.size())}});
    } catch (const std::invalid_argument& error) {
      problem = error.what();
    }
    std::puts(problem.c_str());
    for (const int64_t i : read_list())
      std::fwrite(arrays[i].data, bytes(arrays[i].dtype), arrays[i].count(), stdout);
  }
}
