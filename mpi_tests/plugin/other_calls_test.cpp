// Files, refusals, errors, and the ways in which programs ask for GPU support.
#include <unistd.h>

#include <filesystem>

#include "plugin/plugin_support.hpp"
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

extern "C" int MPIX_Query_cuda_support();

namespace gw::test {
namespace {

TEST(Support, IsAnnouncedInEveryWay) {
  SKIP_WITHOUT_GPU();
  EXPECT_EQ(MPIX_Query_cuda_support(), 1);
#if !defined(MPIX_CUDA_AWARE_SUPPORT) || !MPIX_CUDA_AWARE_SUPPORT
  ADD_FAILURE() << "linking gpuwire::mpi should define MPIX_CUDA_AWARE_SUPPORT";
#endif
#ifdef MPIX_GPU_SUPPORT_CUDA
  int supported = 0;
  MPIX_GPU_query_support(MPIX_GPU_SUPPORT_CUDA, &supported);
  EXPECT_EQ(supported, 1);
#endif
  Block in{kDevice, 4};  // As PETSc probes.
  const Block out{kDevice, 4};
  MPI_Allreduce(in.fill(1).data(), out.data(), 1, MPI_INT, MPI_SUM, MPI_COMM_SELF);
  EXPECT_TRUE(out.holds(1));
}

TEST(Files, TakeGpuBuffersInEveryForm) {
  constexpr int kSize = 3 * MiB + 5;
  const std::string path = std::filesystem::temp_directory_path() / cat("gpuwire-io-", getpid());
  MPI_File file = MPI_FILE_NULL;
  ASSERT_EQ(MPI_File_open(MPI_COMM_SELF, path.c_str(),
                          MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL,
                          &file),
            MPI_SUCCESS);
  Block out{usual_kind(), kSize};
  Block in{usual_kind(), kSize + 100};
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Status status;
  const uint64_t staged = counter("staged_calls");

  MPI_File_write_all(file, out.fill(1).data(), kSize, MPI_BYTE, &status);
  MPI_File_read_at(file, 0, in.fill(1).data(), kSize + 100, MPI_BYTE, &status);
  EXPECT_EQ(count_of(status), kSize);
  EXPECT_TRUE(in.holds(1)) << "a short read leaves the rest alone";

  MPI_File_iwrite_at(file, 0, out.fill(2).data(), kSize, MPI_BYTE, &request);
  MPI_Wait(&request, &status);
  MPI_File_read_at_all_begin(file, 0, in.data(), kSize, MPI_BYTE);
  MPI_File_read_at_all_end(file, in.data(), &status);
  EXPECT_TRUE(in.holds(2, kSize));

  MPI_File_write_at_all_begin(file, 0, out.fill(3).data(), kSize, MPI_BYTE);
  MPI_File_write_at_all_end(file, out.data(), &status);
  MPI_File_iread_at(file, 0, in.data(), kSize, MPI_BYTE, &request);
  MPI_Wait(&request, &status);
  EXPECT_TRUE(in.holds(3, kSize));
  EXPECT_EQ(counter("staged_calls") - staged, have_gpu() ? 6 : 0);
  MPI_File_close(&file);
}

TEST(Errors, ARefusalNamesItsCall) {
  SKIP_WITHOUT_GPU();
  const Block block{kDevice, 8};
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  testing::internal::CaptureStderr();
  EXPECT_EQ(class_of(MPI_Buffer_attach(block.data(), 8)), MPI_ERR_UNSUPPORTED_OPERATION);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "MPI_Buffer_attach: this call takes only host memory",
                      testing::internal::GetCapturedStderr());
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
}

int calls = 0;
void count_call(MPI_Comm*, int*, ...) { ++calls; }

TEST(Errors, GoThroughTheHandlerOnce) {
  SKIP_WITHOUT_GPU();
  const Comm comm;
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_create_errhandler(count_call, &handler);
  MPI_Comm_set_errhandler(comm, handler);
  MPI_Errhandler_free(&handler);
  Block block{kDevice, 100};
  EXPECT_EQ(class_of(MPI_Send(block.data(), 8 * MiB, MPI_BYTE, 0, 0, comm)), MPI_ERR_BUFFER);
  EXPECT_EQ(class_of(MPI_Send(block.data(), 8, MPI_BYTE, 99, 0, comm)), MPI_ERR_RANK);
  EXPECT_EQ(class_of(MPI_Send(block.data(), 8, MPI_BYTE, 0, -4, comm)), MPI_ERR_TAG);
  EXPECT_EQ(class_of(MPI_Recv(block.data(), -1, MPI_BYTE, 0, 0, comm, MPI_STATUS_IGNORE)),
            MPI_ERR_COUNT);
  EXPECT_EQ(calls, 4);

  std::array<MPI_Request, 2> requests{};
  std::array<MPI_Status, 2> statuses{};
  MPI_Isend(block.data(), 50, MPI_BYTE, rank(), 0, comm, requests.data());
  MPI_Irecv(block.data() + 50, 10, MPI_BYTE, rank(), 0, comm, &requests[1]);
  EXPECT_EQ(MPI_Waitall(2, requests.data(), statuses.data()), MPI_ERR_IN_STATUS);
  EXPECT_EQ(std::pair(statuses[0].MPI_ERROR, statuses[1].MPI_ERROR),
            std::pair(MPI_SUCCESS, MPI_ERR_TRUNCATE));
}

}  // namespace
}  // namespace gw::test
