#include "support/random_type.hpp"

namespace gw::test {
namespace {

size_t span_of(MPI_Datatype type, int count, MPI_Aint& low) {
  MPI_Aint bound = 0;
  MPI_Aint extent = 0;
  MPI_Aint span = 0;
  MPI_Type_get_extent(type, &bound, &extent);
  MPI_Type_get_true_extent(type, &low, &span);
  return span + extent * (count - 1);
}

/// Resized so that its elements follow each other without overlap, a few bytes apart.
MPI_Datatype tidied(MPI_Datatype type, MPI_Aint padding) {
  MPI_Aint low = 0;
  MPI_Aint span = 0;
  MPI_Datatype result = MPI_DATATYPE_NULL;
  MPI_Type_get_true_extent(type, &low, &span);
  MPI_Type_create_resized(type, low, span + padding, &result);
  MPI_Type_free(&type);
  return result;
}

/// Every process has a part of it.
MPI_Datatype random_darray(std::mt19937_64& random, int order, MPI_Datatype part) {
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  const int dimensions = 1 + below(2);
  std::array<int, 2> sizes{};
  std::array<int, 2> distributions{};
  std::array<int, 2> blocks{};
  std::array<int, 2> grid{};
  int processes = 1;
  for (int axis = 0; axis < dimensions; ++axis) {
    const int kind = below(4);
    processes *= grid.at(axis) = kind == 0 ? 1 : 2;
    distributions.at(axis) = kind == 0   ? MPI_DISTRIBUTE_NONE
                             : kind == 1 ? MPI_DISTRIBUTE_BLOCK
                                         : MPI_DISTRIBUTE_CYCLIC;
    blocks.at(axis) = kind == 3 ? 2 : MPI_DISTRIBUTE_DFLT_DARG;
    sizes.at(axis) = 3 + below(5);
  }
  MPI_Datatype made = MPI_DATATYPE_NULL;
  MPI_Type_create_darray(processes, below(processes), dimensions, sizes.data(),
                         distributions.data(), blocks.data(), grid.data(), order, part, &made);
  return made;
}

}  // namespace

Type random_type(std::mt19937_64& random, int depth) {
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  MPI_Datatype made = MPI_DATATYPE_NULL;
  if (depth == 0) {
    const std::array basics{MPI_CHAR,       MPI_SHORT,    MPI_INT, MPI_DOUBLE, MPI_C_DOUBLE_COMPLEX,
                            MPI_DOUBLE_INT, MPI_SHORT_INT};
    MPI_Type_dup(basics.at(below(basics.size())), &made);
    return Type{made};
  }
  return random_type_from(random, random_type(random, depth - 1), depth - 1);
}

Type random_type_from(std::mt19937_64& random, MPI_Datatype part, int depth) {
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  MPI_Datatype made = MPI_DATATYPE_NULL;
  MPI_Aint low = 0;
  MPI_Aint extent = 0;
  MPI_Type_get_extent(part, &low, &extent);
  const int count = 1 + below(5);
  const int length = 1 + below(3);
  std::vector<int> lengths;
  std::vector<int> places;
  for (int i = 0; i < count; ++i) {
    lengths.push_back(i == 0 ? length : below(length + 1));
    places.push_back((length + 1) * (i - 1) + below(2));
  }
  std::shuffle(places.begin(), places.end(), random);
  std::vector<MPI_Aint> offsets(places.begin(), places.end());
  for (MPI_Aint& offset : offsets) offset *= extent;
  const std::array sizes{count + 2, length + 1, 2};
  const int order = below(2) == 0 ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
  switch (below(9)) {
    case 0:
      MPI_Type_contiguous(count, part, &made);
      break;
    case 1:
      MPI_Type_vector(count, length, (length + below(3)) * (below(4) == 0 ? -2 : 1), part, &made);
      break;
    case 2:
      MPI_Type_create_hvector(count, length, length * extent + below(9), part, &made);
      break;
    case 3:
      MPI_Type_indexed(count, lengths.data(), places.data(), part, &made);
      break;
    case 4:
      MPI_Type_create_hindexed(count, lengths.data(), offsets.data(), part, &made);
      break;
    case 5:
      MPI_Type_create_indexed_block(count, length, places.data(), part, &made);
      break;
    case 6:
      MPI_Type_create_subarray(3, sizes.data(), std::array{count, length, 1}.data(),
                               std::array{below(3), below(2), below(2)}.data(), order, part, &made);
      break;
    case 7:
      made = random_darray(random, order, part);
      break;
    default:
      const Type other = random_type(random, depth);
      MPI_Aint other_low = 0;
      MPI_Aint other_extent = 0;
      MPI_Type_get_extent(other, &other_low, &other_extent);
      MPI_Type_create_struct(
          2, std::array{length, 2}.data(),
          std::array<MPI_Aint, 2>{-low, length * extent - other_low + below(9)}.data(),
          std::array<MPI_Datatype, 2>{part, other}.data(), &made);
  }
  return Type{tidied(made, below(2) * below(17))};
}

Type random_long_list(std::mt19937_64& random, MPI_Datatype part) {
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  constexpr int kCount = 300;
  MPI_Aint low = 0;
  MPI_Aint extent = 0;
  MPI_Type_get_extent(part, &low, &extent);
  const int empty = std::array{0, 7, kCount - 2}.at(below(3));
  std::vector<int> lengths(kCount);
  std::vector<int> places(kCount);
  for (int i = 0; i < kCount; ++i) {
    lengths[i] = i == empty ? 1 : i < empty ? 0 : below(3);
    places[i] = 3 * (i - 5) + below(2);
  }
  std::shuffle(places.begin(), places.end(), random);
  std::vector<MPI_Aint> offsets(places.begin(), places.end());
  for (MPI_Aint& offset : offsets) offset *= extent;
  std::vector<MPI_Datatype> types(kCount, part);
  MPI_Datatype made = MPI_DATATYPE_NULL;
  switch (below(5)) {
    case 0:
      MPI_Type_indexed(kCount, lengths.data(), places.data(), part, &made);
      break;
    case 1:
      MPI_Type_create_hindexed(kCount, lengths.data(), offsets.data(), part, &made);
      break;
    case 2:
      MPI_Type_create_indexed_block(kCount, 1 + below(2), places.data(), part, &made);
      break;
    case 3:
      MPI_Type_create_hindexed_block(kCount, 1 + below(2), offsets.data(), part, &made);
      break;
    default:
      MPI_Type_create_struct(kCount, lengths.data(), offsets.data(), types.data(), &made);
  }
  return Type{tidied(made, below(2) * below(17))};
}

TypedBlock::TypedBlock(gpuwire_memory kind, MPI_Datatype type, int count, uint64_t seed)
    : type_{type}, count_{count}, block_{kind, span_of(type, count, low_)} {
  block_.fill(seed);
  first_contents_ = host_copy();
}

std::vector<char> TypedBlock::host_copy() const {
  std::vector<char> bytes(block_.size());
  runtime::copy(bytes.data(), block_.data(), bytes.size());
  return bytes;
}

std::vector<char> TypedBlock::packed() const {
  int size = 0;
  int position = 0;
  MPI_Type_size(type_, &size);
  std::vector<char> bytes(size * count_);
  PMPI_Pack(pointer_to(address_of(host_copy().data()) - low_), count_, type_, bytes.data(),
            size * count_, &position, MPI_COMM_SELF);
  return bytes;
}

testing::AssertionResult TypedBlock::holds(const std::vector<char>& packed) const {
  std::vector<char> expected = first_contents_;
  int position = 0;
  PMPI_Unpack(packed.data(), static_cast<int>(packed.size()), &position,
              pointer_to(address_of(expected.data()) - low_), count_, type_, MPI_COMM_SELF);
  const std::vector<char> actual = host_copy();
  if (actual == expected) return block_.holds(0, 0);
  const auto wrong = std::mismatch(actual.begin(), actual.end(), expected.begin()).first;
  return testing::AssertionFailure() << "byte " << wrong - actual.begin() << " is wrong";
}

}  // namespace gw::test
