// Each collective runs twice from the same input: through PMPI on host memory, and through the
// plugin on the memory under test. The whole of both buffers must then be equal.
#include "plugin/plugin_support.hpp"

namespace gw::test {
namespace {

enum class Form { blocking, started, persistent };

/// Makes a call in one of its forms.
struct Forms {
  bool reference;
  Form form;

  template <class Blocking, class... Arguments>
  void operator()(Blocking* own, Blocking* wrapped, auto* started, auto* init,
                  Arguments... arguments) const {
    MPI_Request request = MPI_REQUEST_NULL;
    const int code = reference                ? own(arguments...)
                     : form == Form::blocking ? wrapped(arguments...)
                     : form == Form::started  ? started(arguments..., &request)
                                              : init(arguments..., MPI_INFO_NULL, &request);
    ASSERT_EQ(code, MPI_SUCCESS);
    const bool persistent = !reference && form == Form::persistent;
    ASSERT_EQ(persistent ? MPI_Start(&request) : MPI_SUCCESS, MPI_SUCCESS);
    ASSERT_EQ(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_SUCCESS);
    ASSERT_EQ(persistent ? MPI_Request_free(&request) : MPI_SUCCESS, MPI_SUCCESS);
  }
};
#define CALL(name, iname, ...) \
  call(PMPI_##name, MPI_##name, MPI_##iname, PERSISTENT(name), __VA_ARGS__)

enum class Memory { gpu, mixed, host };

class Collective : public testing::TestWithParam<std::tuple<Memory, Form, int>> {
 protected:
  using Body = std::function<void(const Forms& call, void* in, void* out)>;

  static int n() { return std::get<2>(GetParam()); }

  void check(const Body& body) const {
    const uint64_t staged = counter("staged_calls");
    const Memory memory = std::get<0>(GetParam());
    const bool on_host = memory == Memory::host || (memory == Memory::mixed && rank() == 1);
    const size_t size = (n() + 4) * (ranks() + 2) * 3 * sizeof(int);
    std::array<std::vector<char>, 2> results;
    for (const bool reference : {true, false}) {
      const gpuwire_memory kind = reference || on_host ? kPageable : usual_kind();
      Block in{kind, size};
      Block out{kind, size};
      body({reference, std::get<1>(GetParam())}, in.fill(rank()).data(),
           out.fill(rank() + 100).data());
      EXPECT_TRUE(in.holds(rank()));
      EXPECT_TRUE(out.holds(0, 0));
      results[reference ? 0 : 1].resize(size);
      runtime::copy(results[reference ? 0 : 1].data(), out.data(), size);
    }
    EXPECT_TRUE(results[0] == results[1]);
    EXPECT_TRUE(memory == Memory::mixed || !stays_on_gpu_ || counter("staged_calls") == staged);
  }

  /// Uneven counts, and places in reverse order with gaps.
  struct Parts {
    Parts(int size, const std::function<int(int)>& extra) {
      for (int i = 0; i < size; ++i) {
        counts.push_back(n() + extra(i) % 3);
        places.push_back((size - 1 - i) * (n() + 4));
        bytes.push_back(places.back() * 4);
        addresses.push_back(bytes.back());
      }
    }
    std::vector<int> counts, places, bytes;
    std::vector<MPI_Aint> addresses;
    std::vector<MPI_Datatype> types = std::vector<MPI_Datatype>(64, MPI_UNSIGNED);
  };

  /// An int in every second place.
  static Type spaced() {
    MPI_Datatype made = MPI_DATATYPE_NULL;
    MPI_Type_create_resized(MPI_UNSIGNED, 0, 8, &made);
    return Type{made};
  }

  MPI_Datatype u_ = MPI_UNSIGNED;
  bool stays_on_gpu_ = true;
};

TEST_P(Collective, Rooted) {
  const Comm owner = reversed_world();
  MPI_Comm comm = owner;
  const Type gappy = spaced();
  const int own = rank_in(comm);
  const int root = ranks() / 2;
  const Parts p{ranks(), [](int i) { return i; }};
  for (MPI_Datatype t : {u_, static_cast<MPI_Datatype>(gappy)}) {
    check([&](auto& call, void*, void* out) {
      CALL(Bcast, Ibcast, out, n(), own == 0 ? t : u_, root, comm);
    });
    for (const bool in_place : {false, own == root}) {
      const auto at = [&](void* buffer) { return in_place ? MPI_IN_PLACE : buffer; };
      check([&](auto& call, void* in, void* out) {
        CALL(Gather, Igather, at(in), n(), u_, out, n(), t, root, comm);
      });
      check([&](auto& call, void* in, void* out) {
        CALL(Gatherv, Igatherv, at(in), p.counts[own], u_, out, p.counts.data(), p.places.data(), t,
             root, comm);
      });
      check([&](auto& call, void* in, void* out) {
        CALL(Scatter, Iscatter, in, n(), t, at(out), n(), u_, root, comm);
      });
      check([&](auto& call, void* in, void* out) {
        CALL(Scatterv, Iscatterv, in, p.counts.data(), p.places.data(), u_, at(out), p.counts[own],
             t, root, comm);
      });
      // MPICH 4.0 crashes on a large reduction in place to any other root.
      check([&](auto& call, void* in, void* out) {
        CALL(Reduce, Ireduce, own == 0 && t == u_ ? MPI_IN_PLACE : in, out, n(), u_, MPI_SUM, 0,
             comm);
      });
    }
  }
}

TEST_P(Collective, AllToAll) {
  MPI_Comm comm = MPI_COMM_WORLD;
  const Type gappy = spaced();
  const Parts p{ranks(), [](int i) { return i; }};
  const Parts q{ranks(), [](int i) { return i + rank(); }};
  for (const bool in_place : {false, true}) {
    const auto at = [&](void* buffer) { return in_place ? MPI_IN_PLACE : buffer; };
    for (MPI_Datatype t : {u_, static_cast<MPI_Datatype>(gappy)}) {
      check([&](auto& call, void* in, void* out) {
        CALL(Allgather, Iallgather, at(in), n(), u_, out, n(), t, comm);
      });
      check([&](auto& call, void* in, void* out) {
        CALL(Allgatherv, Iallgatherv, at(in), p.counts[rank()], u_, out, p.counts.data(),
             p.places.data(), t, comm);
      });
    }
    check([&](auto& call, void* in, void* out) {
      CALL(Alltoall, Ialltoall, at(in), n(), MPI_Datatype{gappy}, out, n(), u_, comm);
    });
    check([&](auto& call, void* in, void* out) {
      CALL(Alltoallv, Ialltoallv, at(in), q.counts.data(), q.places.data(), u_, out,
           q.counts.data(), q.places.data(), u_, comm);
    });
    check([&](auto& call, void* in, void* out) {
      CALL(Alltoallw, Ialltoallw, at(in), q.counts.data(), q.bytes.data(), q.types.data(), out,
           q.counts.data(), q.bytes.data(), q.types.data(), comm);
    });
  }
}

TEST_P(Collective, Reductions) {
  MPI_Comm comm = MPI_COMM_WORLD;
  MPI_Op keep_later = MPI_OP_NULL;  // It does not commute.
  MPI_Op_create(
      [](void* a, void* b, int* count, MPI_Datatype*) {
        for (int i = 0; i < *count; ++i)
          static_cast<unsigned*>(b)[i] |= static_cast<unsigned*>(a)[i] & 0xff;
      },
      0, &keep_later);
  const Parts p{ranks(), [](int i) { return i; }};
  for (MPI_Op op : {MPI_Op{MPI_SUM}, keep_later}) {
    stays_on_gpu_ = op == MPI_SUM;
    for (const bool in_place : {false, true}) {
      const auto at = [&](void* buffer) { return in_place ? MPI_IN_PLACE : buffer; };
      // What MPI leaves undefined is overwritten before the comparison.
      const auto forget = [](void* out, size_t from, size_t count) {
        runtime::copy(static_cast<int*>(out) + from, std::vector<int>(count).data(),
                      count * sizeof(int));
      };
      check([&](auto& call, void* in, void* out) {
        CALL(Allreduce, Iallreduce, at(in), out, n(), u_, op, comm);
      });
      check([&](auto& call, void* in, void* out) {
        CALL(Scan, Iscan, at(in), out, n(), u_, op, comm);
      });
      check([&](auto& call, void* in, void* out) {
        CALL(Exscan, Iexscan, at(in), out, n(), u_, op, comm);
        forget(out, 0, rank() == 0 ? n() : 0);
      });
      check([&](auto& call, void* in, void* out) {
        CALL(Reduce_scatter_block, Ireduce_scatter_block, at(in), out, n(), u_, op, comm);
        forget(out, n(), in_place ? n() * ranks() : 0);
      });
      check([&](auto& call, void* in, void* out) {
        CALL(Reduce_scatter, Ireduce_scatter, at(in), out, p.counts.data(), u_, op, comm);
        forget(out, p.counts[rank()], in_place ? (n() + 2) * ranks() : 0);
      });
    }
    check([&](auto& call, void* in, void* out) {
      (call.reference ? PMPI_Reduce_local : MPI_Reduce_local)(in, out, n(), u_, op);
    });
  }
  MPI_Op_free(&keep_later);
}

TEST_P(Collective, Neighbourhood) {
  const Comm line{[](MPI_Comm* c) {
    MPI_Cart_create(MPI_COMM_WORLD, 1, std::array{ranks()}.data(), std::array{0}.data(), 0, c);
  }};
  MPI_Comm comm = line;
  const Parts p{2, [](int) { return 0; }};
  check([&](auto& call, void* in, void* out) {
    CALL(Neighbor_allgather, Ineighbor_allgather, in, n(), u_, out, n(), u_, comm);
  });
  check([&](auto& call, void* in, void* out) {
    CALL(Neighbor_allgatherv, Ineighbor_allgatherv, in, n(), u_, out, p.counts.data(),
         p.places.data(), u_, comm);
  });
  check([&](auto& call, void* in, void* out) {
    CALL(Neighbor_alltoall, Ineighbor_alltoall, in, n(), u_, out, n(), u_, comm);
  });
  check([&](auto& call, void* in, void* out) {
    CALL(Neighbor_alltoallv, Ineighbor_alltoallv, in, p.counts.data(), p.places.data(), u_, out,
         p.counts.data(), p.places.data(), u_, comm);
  });
  check([&](auto& call, void* in, void* out) {
    CALL(Neighbor_alltoallw, Ineighbor_alltoallw, in, p.counts.data(), p.addresses.data(),
         p.types.data(), out, p.counts.data(), p.addresses.data(), p.types.data(), comm);
  });
}

TEST_P(Collective, Intercommunicator) {
  if (ranks() == 1) GTEST_SKIP() << "needs two ranks";
  stays_on_gpu_ = false;
  const Comm owner = even_against_odd();
  MPI_Comm comm = owner;
  const int root = rank() % 2 == 1 ? 0 : rank() == 0 ? MPI_ROOT : MPI_PROC_NULL;
  check([&](auto& call, void*, void* out) { CALL(Bcast, Ibcast, out, n(), u_, root, comm); });
  check([&](auto& call, void* in, void* out) {
    CALL(Gather, Igather, in, n(), u_, out, n(), u_, root, comm);
  });
  check([&](auto& call, void* in, void* out) {
    CALL(Alltoall, Ialltoall, in, n(), u_, out, n(), u_, comm);
  });
  check([&](auto& call, void* in, void* out) {
    CALL(Allreduce, Iallreduce, in, out, n(), u_, MPI_Op{MPI_BXOR}, comm);
  });
}

const auto kForms = testing::Values(Form::blocking, Form::started, Form::persistent);
INSTANTIATE_TEST_SUITE_P(All, Collective,
                         testing::Combine(testing::Values(Memory::gpu, Memory::mixed), kForms,
                                          testing::Values(1, 5001)));
INSTANTIATE_TEST_SUITE_P(Host, Collective,
                         testing::Combine(testing::Values(Memory::host), kForms,
                                          testing::Values(7)));

}  // namespace
}  // namespace gw::test
