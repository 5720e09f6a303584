#pragma once

namespace jaxconv::cuda {

// What a ring of stages needs to know of its kernel. Places are bytes into shared memory.
struct RingLayout {
  int stages, stage_bytes;
  int b_start;            // Within a stage, which starts with A.
  int transaction_bytes;  // What the loads of one stage bring.
  int barriers_start;
  int cluster;  // Blocks that multicast into each other's stages.
  int consumers, consumer_warps;
  bool ping_pong;  // Two consumers take whole tiles in turn, so only one reads each stage.

  // A full and an empty barrier for each stage, and one for each consumer's turn.
  static constexpr int barrier_bytes(int stages, int consumers) {
    return 8 * (2 * stages + consumers);
  }
};

}  // namespace jaxconv::cuda
