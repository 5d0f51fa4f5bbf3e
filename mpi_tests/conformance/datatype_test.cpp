// Datatypes through the library's own API, over every setup.
#include "support/random_type.hpp"
#include "support/setups.hpp"

namespace gw::test {
namespace {

class Datatypes : public SetupTest {
 protected:
  void check(MPI_Datatype type, int count, gpuwire_memory from, gpuwire_memory to,
             int peer = 1 - rank()) {
    const TypedBlock out{from, type, count, 1};
    const TypedBlock in{to, type, count, 2};
    gpuwire::Request receive = context().irecv_typed(in.origin(), count, type, peer);
    context().isend_typed(out.origin(), count, type, peer).wait();
    EXPECT_EQ(receive.wait().size, out.packed().size());
    EXPECT_TRUE(in.holds(out.packed()));
  }
};

TEST_P(Datatypes, RandomTypesMatchMpiPack) {
  std::mt19937_64 random{7};
  for (int round = 0; round < 30; ++round) {
    SCOPED_TRACE(round);
    const Type type = random_type(random, round % 6);
    const std::array kinds{usual_kind(), usual_kind(), kPageable};
    check(type, round % 6 < 3 && round % 4 == 0 ? 3000 : 1 + round % 3, kinds[random() % 3],
          kinds[random() % 3]);
  }
}

TEST_P(Datatypes, KernelsDoNotGrowWithBlocks) {
  SKIP_WITHOUT_GPU();
  MPI_Datatype face = MPI_DATATYPE_NULL;
  MPI_Type_vector(16384, 1, 8, MPI_DOUBLE, &face);
  check(Type{face}, 1, kDevice, kDevice);
  EXPECT_LE(context().counter("kernels"), 4);
}

TEST_P(Datatypes, ARankSendsToItself) {
  MPI_Datatype face = MPI_DATATYPE_NULL;
  MPI_Type_vector(9000, 1, 3, MPI_INT, &face);
  const Type type{face};
  for (const gpuwire_memory kind : memory_kinds()) check(type, 1, usual_kind(), kind, rank());
}

INSTANTIATE_FOR_ALL_SETUPS(Datatypes);

}  // namespace
}  // namespace gw::test
