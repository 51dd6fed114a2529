// Running a large batch a few rows at a time, so that its values stay small.
#include <algorithm>
#include <cstring>

#include "module.h"

namespace collage {
namespace {

// Some rows of the client's call. Their outputs go into their places in the whole ones.
class Piece final : public Call {
 public:
  Piece(Call& client, List cut, int64_t rows, size_t outputs) : client_(client), cut_(cut), rows_(rows), wholes_(outputs) {
    inputs = client.inputs;
    for (int64_t at : cut) shapes_.emplace_back(inputs[at].shape, inputs[at].shape + inputs[at].rank);
  }

  void move_to(int64_t first, int64_t end) {
    first_ = first;
    for (int64_t at = 0; at < cut_.size; ++at) {
      const Value& whole = client_.inputs[cut_[at]];
      shapes_[at][0] = end - first;
      inputs[cut_[at]] = {static_cast<const char*>(whole.data) + first * row_bytes(whole), shapes_[at].data(), whole.rank, whole.type, nullptr};
    }
  }

  Status finish() {
    for (size_t at = 0; at < wholes_.size(); ++at) {
      if (Status status = client_.take(at, wholes_[at].value)) return status;
    }
    return kOk;
  }

  Status place(int output, const Value& like, void** address) override {
    Whole& whole = wholes_[output];
    if (!whole.value.type) {
      whole.shape.assign(like.shape, like.shape + like.rank);
      whole.shape[0] = rows_;
      whole.value = {nullptr, whole.shape.data(), like.rank, like.type, nullptr};
      if (Status status = client_.place(output, whole.value, address)) return status;
      if (!(whole.value.data = *address ? *address : whole.memory.fit(whole.value.bytes()))) return no_memory();
    }
    *address = static_cast<char*>(const_cast<void*>(whole.value.data)) + first_ * row_bytes(like);
    return kOk;
  }

  Status take(int output, const Value& made) override {
    void* address = nullptr;
    const Status status = place(output, made, &address);
    if (!status && address != made.data && made.bytes()) std::memcpy(address, made.data, made.bytes());
    return status;
  }

  Status delegate(void* runner, const Route& route, Call& call) override { return client_.delegate(runner, route, call); }
  void pause() override { client_.pause(); }
  void resume() override { client_.resume(); }

 private:
  struct Whole {
    Value value{};
    std::vector<int64_t> shape;
    Arena memory;  // unless the client has given some
  };

  static int64_t row_bytes(const Value& value) { return value.count(1, value.rank) * item_bytes(value.type); }

  Call& client_;
  const List cut_;
  const int64_t rows_;
  int64_t first_ = 0;
  std::vector<std::vector<int64_t>> shapes_;
  std::vector<Whole> wholes_;
};

}  // namespace

int64_t Module::count_pieces(const Call& call) const {
  int64_t rows = 0, elements = 0;
  for (int64_t at : pieces.inputs) {
    const Value& value = call.inputs[at];
    if (value.type <= kAbsent || !value.data || !value.rank || (rows && value.shape[0] != rows) || !value.count()) return 1;
    rows = value.shape[0], elements = std::max(elements, value.count());
  }
  return elements <= pieces.elements || rows > pieces.most_rows ? 1 : std::min(rows, (elements - 1) / pieces.elements + 1);
}

Status Module::run_in_pieces(Call& call, int64_t count, bool* guarded) {
  const int64_t rows = call.inputs[pieces.inputs[0]].shape[0];
  Piece piece(call, pieces.inputs, rows, outputs.size());
  for (int64_t at = 0; at < count; ++at) {
    piece.move_to(at * rows / count, (at + 1) * rows / count);
    if (Status status = run_whole(piece, false, guarded)) {
      Choice choice;
      if (status == kOutOfRange) choose(call, false, &choice);  // for a message with the caller's own shapes
      return status;
    }
  }
  return piece.finish();
}

}  // namespace collage
