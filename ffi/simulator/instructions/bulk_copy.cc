// TMA. A load lands at a later, random turn; a store leaves at the wait that covers it.
#include <cstring>

#include "simulator/decoder.h"
#include "simulator/tensor_map.h"

namespace jaxconv::simulator {
namespace {

constexpr int kTileAlignment = 128;
constexpr int kMapAlignment = 64;

// The rows of global memory that a copy moves.
struct Box {
  std::vector<BoxRow> rows;
  TileLayout layout;
  int alignment;
  bool rounds_to_tf32 = false;

  uint32_t bytes() const { return rows.size() * layout.row_bytes; }
};

TensorMap read_map(Warp& warp, uint64_t address) {
  const Space space = Space(address >> kSpaceShift);
  if (space == Space::kLocal || space == Space::kShared) {
    fail("a tensor map must be in parameter, constant or global memory. A parameter is copied to ",
         "local memory unless it is __grid_constant__");
  }
  check_alignment(address, kMapAlignment);
  TensorMap map;
  if (space == Space::kParam) {
    warp.access(Space::kGeneric, address + sizeof map - 1, 1, Event::kLoad);
    std::memcpy(&map, warp.access(Space::kGeneric, address, 1, Event::kLoad), sizeof map);
  } else {
    std::memcpy(&map, warp.launch.global(address, sizeof map, false), sizeof map);
  }
  if (map.magic != TensorMap::kMagic) fail("there is no tensor map at ", Hex{address});
  return map;
}

// Either [map, {coordinates}] or a plain address with a size.
class GlobalOperand {
 public:
  GlobalOperand(Decoder& d, int index, bool store) : address_(d.address(index)), store_(store) {
    if (!d.take("tensor")) {
      size_ = d.in(2);
      return;
    }
    const size_t rank = d.need_one({"1d", "2d", "3d", "4d", "5d"}) + 1;
    if (d.operand(index).items.size() == 2) coordinates_ = d.ins(d.operand(index).items[1]);
    if (coordinates_.size() != rank) fail("it needs ", rank, " coordinates");
    im2col_ = d.take_one({"tile", store ? "im2col_no_offs" : "im2col"}) == 1;
    if (im2col_ && !store) offsets_ = d.ins(3);
    if (im2col_ && !store && offsets_.size() + 2 != rank) fail("it needs ", rank - 2, " offsets");
  }

  bool is_tensor() const { return !size_; }
  bool has_offsets() const { return !offsets_.empty(); }

  Box box(Warp& warp, int lane) const {
    const uint64_t address = address_.at(warp, lane);
    if (is_tensor()) return tensor_box(warp, lane, read_map(warp, address));
    const int bytes = warp.get(*size_, lane);
    if (bytes <= 0 || bytes % kChunkBytes) fail("a size of ", bytes, ", not a multiple of 16");
    check_alignment(address, kChunkBytes);
    return {{{address, 0, bytes}}, {bytes}, kChunkBytes};
  }

 private:
  Box tensor_box(Warp& warp, int lane, const TensorMap& map) const {
    if (map.rank != coordinates_.size() || map.im2col != im2col_) {
      fail("the instruction does not fit its ", map.im2col ? "im2col" : "tiled", " map of rank ",
           map.rank);
    }
    Coordinates start{}, offsets{};
    for (int i = 0; i < map.rank; ++i) start[i] = int32_t(warp.get(coordinates_[i], lane));
    for (size_t i = 0; i < offsets_.size(); ++i)
      offsets[i + 1] = uint16_t(warp.get(offsets_[i], lane));

    if (start[0] * map.element_bytes % kChunkBytes) {
      fail("the innermost coordinate, ", start[0], ", is not at a multiple of 16 bytes");
    }
    if (store_ && std::ranges::min(start) < 0) fail("a TMA store at a negative coordinate");
    if (store_ && (std::ranges::min(map.lower) < 0 || std::ranges::max(map.upper) > 0)) {
      fail("an im2col store whose corners lie outside the tensor");
    }
    if (im2col_ && map.steps[0] != 1) {
      warp.launch.refuse_unconfirmed("an element stride on the channels of an im2col map");
    }
    if (map.strides_descend()) {
      if (im2col_) warp.launch.refuse_unconfirmed("an im2col map whose strides descend");
      if (store_) warp.launch.refuse_unconfirmed("a store through a map whose strides descend");
      if (!store_) warp.launch.refuse_unconfirmed("a load through a map whose strides descend");
    }
    return {im2col_ ? map.im2col_rows(start, offsets) : map.tiled_rows(start),
            {map.row_bytes(), map.swizzle},
            kTileAlignment,
            map.rounds_to_tf32};
  }

  Address address_;
  bool store_, im2col_ = false;
  std::optional<Register> size_;
  std::vector<Register> coordinates_, offsets_;
};

void round_to_tf32(std::span<uint8_t> data) {
  constexpr uint32_t kDropped = (1 << kTf32Shift) - 1, kInfinity = 0x7f800000;
  for (size_t i = 0; i < data.size(); i += sizeof(uint32_t)) {
    uint32_t bits;
    std::memcpy(&bits, &data[i], sizeof bits);
    const bool is_nan = (bits & INT32_MAX) > kInfinity;
    bits = (is_nan ? INT32_MAX : bits + kDropped / 2 + (bits >> kTf32Shift & 1)) & ~kDropped;
    std::memcpy(&data[i], &bits, sizeof bits);
  }
}

std::vector<uint8_t> gather(Warp& warp, const Box& box) {
  std::vector<uint8_t> data(box.bytes());
  uint8_t* to = data.data();
  Counters& counters = warp.launch.counters;
  for (const BoxRow& row : box.rows) {
    const int bytes = row.end - row.begin;
    if (bytes) std::memcpy(to + row.begin, warp.global(row.address, bytes, false), bytes);
    counters.fill_bytes += box.layout.row_bytes - bytes;
    to += box.layout.row_bytes;
  }
  counters.tma_bytes += data.size();
  if (box.rounds_to_tf32) round_to_tf32(data);
  return data;
}

// Calls body(offset in the box, place) for each chunk, after looking for races.
void claim_chunks(Warp& warp, SharedPlace tile, const Box& box, const Event& event, auto body) {
  for (uint32_t at = 0; at < box.bytes(); at += kChunkBytes) {
    const SharedPlace chunk =
        tile.block->place(box.layout.locate(tile.offset, at), kChunkBytes, kChunkBytes);
    tile.block->storage.history.record(chunk.offset, kChunkBytes, event,
                                       warp.knowledge.of(warp.lane));
    body(at, chunk);
  }
}

void load(Decoder& d, Space space) {
  d.need_one({"mbarrier::complete_tx::bytes"});
  const Address target = d.address(0);
  const GlobalOperand source(d, 1, false);
  const int barrier_index = source.is_tensor() ? 2 : 3;
  const Address barrier_address = d.address(barrier_index);
  std::optional<Register> multicast;
  if (d.take("multicast::cluster")) multicast = d.in(barrier_index + 1 + source.has_offsets());

  d.emit_per_lane([=](Warp& warp, int lane) {
    const Box box = source.box(warp, lane);
    const SharedPlace tile = warp.shared(space, target.at(warp, lane), box.bytes(), box.alignment);
    const SharedPlace signal = warp.shared(space, barrier_address.at(warp, lane), 8, 8);
    if (tile.block != signal.block) fail("the tile and its mbarrier are in different blocks");
    const auto data = std::make_shared<const std::vector<uint8_t>>(gather(warp, box));

    Cluster& cluster = warp.block.cluster;
    uint16_t ranks = multicast ? warp.get(*multicast, lane) : 1 << tile.block->rank;
    if (!ranks) fail("a multicast to no block");
    for (; ranks; ranks &= ranks - 1) {
      Block& block = cluster.peer(std::countr_zero(ranks));
      MBarrier& barrier = block.mbarrier(signal.offset, warp);
      if (!barrier.agent) barrier.agent = cluster.agents.add();
      const Event event = warp.event(Event::kBulkLoad, barrier.agent, barrier.phase + 1);
      const SharedPlace place{&block, tile.offset};
      block.admit(event);
      // The phase needs these bytes, so it also shows that the sender has passed its waits.
      warp.knowledge.show_waits(1u << lane, barrier.arrived.waits);
      claim_chunks(warp, place, box, event, [](uint32_t, SharedPlace chunk) {
        std::memset(chunk.data(), kPoison, kChunkBytes);
      });
      cluster.deliveries.push_back(
          {&warp, warp.instruction, lane, &barrier, barrier.phase, place, box.layout, data});
    }
    warp.maybe_give_way();
  });
}

void store(Decoder& d) {
  d.need_one({"bulk_group"});
  d.emit_per_lane(
      [target = GlobalOperand(d, 0, true), source = d.address(1)](Warp& warp, int lane) {
        const Box box = target.box(warp, lane);
        if (box.rounds_to_tf32) warp.launch.refuse_unconfirmed("a store through a tf32 map");
        const SharedPlace tile =
            warp.shared(Space::kShared, source.at(warp, lane), box.bytes(), box.alignment);
        BulkStores& queue = warp.bulk_stores[lane];
        if (!queue.agent) queue.agent = warp.block.cluster.agents.add();
        BulkStores::Store store{warp.event(Event::kBulkStore, queue.agent, queue.committed + 1)};
        claim_chunks(warp, tile, box, store.event, [&](uint32_t at, SharedPlace chunk) {
          const BoxRow& row = box.rows[at / box.layout.row_bytes];
          const int column = at % box.layout.row_bytes;
          // A chunk that begins inside the tensor is written whole.
          if (column >= row.end) return;
          store.transfers.push_back(
              {warp.global(row.address + column, kChunkBytes, true), chunk.data(), kChunkBytes});
        });
        warp.launch.counters.tma_stored_bytes += store.transfers.size() * kChunkBytes;
        queue.stores.push_back(std::move(store));
      });
}

void wait(Decoder& d) {
  d.take("read");
  d.emit_per_lane([groups_left = d.number(0)](Warp& warp, int lane) {
    const auto found = warp.bulk_stores.find(lane);
    if (found == warp.bulk_stores.end()) return;
    BulkStores& queue = found->second;
    for (; !queue.stores.empty(); queue.stores.pop_front()) {
      const auto& [event, transfers] = queue.stores.front();
      if (event.time + groups_left > queue.committed) break;
      for (const Transfer& chunk : transfers) std::memcpy(chunk.to, chunk.from, kChunkBytes);
      warp.knowledge.learn(1u << lane, queue.agent, event.time);
    }
  });
}

void prefetch(Decoder& d) {
  d.ignore({"tensor", "1d", "2d", "3d", "4d", "5d", "L2", "global", "tile", "im2col"});
  d.emit_nothing();
}

}  // namespace

uint32_t TileLayout::locate(uint32_t start, uint32_t at) const {
  // A row that is narrower than its swizzle takes the whole span, and leaves the rest untouched.
  if (row_bytes < swizzle) at = at / row_bytes * swizzle + at % row_bytes;
  return swizzled(start + at, swizzle);
}

void Delivery::land() const {
  if (barrier->phase != phase) {
    fail("wrong transaction count: the phase ended before these ", data->size(),
         " bytes had landed on ", barrier->describe());
  }
  uint8_t* shared = place.block->storage.shared.data();
  for (uint32_t at = 0; at < data->size(); at += kChunkBytes) {
    std::memcpy(shared + layout.locate(place.offset, at), &(*data)[at], kChunkBytes);
  }
  barrier->update(0, -int64_t(data->size()));
}

void decode_bulk_copy(Decoder& d) {
  d.need_architecture(90);
  d.take("L2::cache_hint");
  if (d.take("commit_group")) {
    return d.emit_per_lane([](Warp& warp, int lane) {
      // Empty groups count only once there is a store before them.
      if (warp.bulk_stores.count(lane)) ++warp.bulk_stores[lane].committed;
    });
  }
  if (d.take("wait_group")) return wait(d);
  if (d.take("prefetch")) return prefetch(d);
  const Space to = d.space(), from = d.space();
  if (to == Space::kGlobal && from == Space::kShared) return store(d);
  if (from != Space::kGlobal) d.unknown();
  load(d, to);
}

}  // namespace jaxconv::simulator
