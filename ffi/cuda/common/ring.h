#pragma once

namespace jaxconv::cuda {

// What a ring of stages needs to know of its kernel. Places are bytes into shared memory.
struct RingLayout {
  int most_stages, stage_bytes;
  int b_start;  // Within a stage, which starts with A.
  int barriers_start;
  int cluster;  // Blocks that multicast into each other's stages.
  int consumers, consumer_warps;
  bool ping_pong;    // Two consumers take whole tiles in turn, so only one reads each stage.
  bool take_turns;   // They multiply one after the other: whole tiles, or else each stage.
  int helper_warps;  // They rework each stage that has landed, before the consumers read it.

  // A full, an empty and a ready barrier for each stage, and one for each consumer's turn.
  constexpr int barrier_bytes() const { return 8 * (3 * most_stages + consumers); }
};

}  // namespace jaxconv::cuda
