#include "route.h"

#include <algorithm>
#include <string>

namespace collage {
namespace {

template <class Size>
std::string shape_text(int64_t rank, Size size) {
  std::string text;
  for (int64_t axis = 0; axis < rank; ++axis) text += (axis ? "," : "") + std::to_string(size(axis));
  return "[" + text + "]";
}

std::string shape_text(const Value& value) {
  return shape_text(value.rank, [&](int64_t axis) { return value.shape[axis]; });
}

}  // namespace

void Route::read(Reader& in) {
  formulas.read(in);
  work = in.number();
  in.each(when, [&](Choice& choice) { choice = {in.number(), in.number(), in.list()}; });
  in.each(limits, [&](Limit& limit) { limit = {in.number(), in.number(), in.text()}; });
  in.each(ranges, [&](Range& range) { range = {in.number(), in.number(), in.number(), in.text(), in.text(), in.list()}; });
  in.each(ceilings, [&](Ceiling& ceiling) { ceiling = {in.number(), in.number(), in.text()}; });
  sources = in.list();
  in.each(shapes, [&](Shape& shape) { shape = {in.number(), in.list(), in.list(), in.text()}; });
  in.each(programs, [&](Program& program) { program = {in.number(), in.number(), in.number(), in.list(), in.list(), in.number()}; });
}

bool Route::is_chosen(const Call& call) const {
  return std::all_of(when.begin(), when.end(), [&](const Choice& choice) {
    const Value& value = call.inputs[choice.input];
    return value.data && value.count() == 1 &&
           std::count(choice.values.begin(), choice.values.end(), value.extremes().first) != choice.others;
  });
}

Status Route::check_indices(const Call& call, const Port* ports) const {
  for (const Limit& limit : limits) {
    const Value& value = call.inputs[limit.input];
    if (!value.data || !value.count()) continue;
    const auto [least, most] = value.extremes();
    if (-limit.size <= least && most < limit.size) continue;
    return fail(kBadInput,
                "Input %s holds %ld, but it indexes a table of %ld entries at node %s. Keep it within 0..%ld; if it holds "
                "tokens, use the model's own tokenizer.",
                ports[limit.input].name, most < limit.size ? least : most, limit.size, limit.node, limit.size - 1);
  }
  return kOk;
}

Status Route::admit(Call& call, const Port* ports) const {
  for (int64_t at = 0; at < sources.size; ++at) {
    const Value& value = call.inputs[sources[at]];
    const Shape& shape = shapes[at];
    auto fits = [](int64_t fixed, int64_t size) { return fixed < 0 || fixed == size; };
    if (!value.type || shape.rank < 0) continue;
    if (std::equal(shape.fixed.begin(), shape.fixed.end(), value.shape, value.shape + value.rank, fits)) continue;
    return fail(kOutOfRange, "Input %s has shape %s, but the module is for %s. Pass that shape, or optimize the model for this one.",
                ports[sources[at]].name, shape_text(value).c_str(), shape.text);
  }
  call.sizes.assign(formulas.count(), 0);
  int64_t* symbol = call.sizes.data() + formulas.symbols - ranges.size();
  for (const Range& range : ranges) {
    const int64_t* place = range.places.begin();
    while (place != range.places.end() && call.inputs[place[0]].rank <= place[1]) place += 2;
    const int64_t size = *symbol++ = place == range.places.end() ? range.low : call.inputs[place[0]].shape[place[1]];
    if (range.low <= size && size <= range.high && (size - range.low) % range.step == 0) continue;
    return fail(kOutOfRange, "Input %s has %s=%ld, but the module is for %s. Keep to that, or optimize with a wider --dim.",
                ports[place[0]].name, range.name, size, range.bounds);
  }
  formulas.evaluate(call.sizes.data());
  for (const auto& [place, most, text] : ceilings) {
    if (call.sizes[place] <= most) continue;
    return fail(kOutOfRange, "The call has %s=%ld, but the model is for at most %ld. Keep to that.", text, call.sizes[place], most);
  }
  for (int64_t at = 0; at < sources.size; ++at) {
    const Value& value = call.inputs[sources[at]];
    const Shape& shape = shapes[at];
    auto wanted = [&](int64_t axis) { return call.sizes[shape.places[axis]]; };
    for (int64_t axis = 0; value.type && axis < shape.rank; ++axis) {
      if (value.shape[axis] == wanted(axis)) continue;
      return fail(kOutOfRange, "Input %s has shape %s, but the module is for %s, which the other inputs make %s. Make them agree.",
                  ports[sources[at]].name, shape_text(value).c_str(), shape.text, shape_text(shape.rank, wanted).c_str());
    }
  }
  return kOk;
}

const Program& Route::program_for(const Call& call) const {
  const Program* program = &programs.back();
  while (program != programs.data() && call.sizes[work] < program->least_work) --program;
  return *program;
}

List Route::range_sizes(const Call& call) const {
  const int64_t count = ranges.size();
  return {call.sizes.data() + formulas.symbols - count, count};
}

}  // namespace collage
