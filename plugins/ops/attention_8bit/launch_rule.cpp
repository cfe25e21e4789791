#include "ops/attention_8bit/launch_rule.h"

#include <algorithm>

namespace trt_fuse::attention {
namespace {

constexpr int kMostPartialBytes = 32 << 20;
constexpr int kShortestPart = 8;  // in key tiles

// What a block spends on starting and finishing, and what the merge takes, in key tiles' time.
constexpr int kBlockOverhead = 1;
constexpr int kMergeOverhead = 1;

int most_parts(Tiles const& tiles) { return tiles.key_tiles / kShortestPart; }

}  // namespace

int most_partials(Tiles const& tiles) {
  if (most_parts(tiles) < 2) return 0;
  return std::min<int64_t>(tiles.all_query_tiles() * most_parts(tiles),
                           kMostPartialBytes / kVectorBytes / tiles.layout.partial_output());
}

KeySplit plan_key_split(Tiles const& tiles, Gpu const& gpu) {
  int const count = tiles.all_query_tiles();
  int const wave = gpu.multiprocessors * resident_tiles(tiles.layout.size, gpu.code_arch);
  int const last = count % wave;
  KeySplit best{count};
  if (last == 0) return best;

  int least = tiles.key_tiles + kBlockOverhead;
  for (int parts = 2; parts <= std::min(most_parts(tiles), most_partials(tiles) / last); ++parts) {
    int const length = ceil_div(tiles.key_tiles, parts);
    int const partials = last * ceil_div(tiles.key_tiles, length);
    int const time = ceil_div(partials, wave) * (length + kBlockOverhead) + kMergeOverhead;
    if (time < least) best = {count - last, partials, Divisor(last), length}, least = time;
  }
  return best;
}

}  // namespace trt_fuse::attention
