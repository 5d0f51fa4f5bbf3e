// How the cases on streams are timed and checked, for gpuwire and for the other libraries alike.
// It needs only C++17. All of it is collective, and prints lines of "case,method,microseconds".
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace gw::tools {

/// The size of every buffer that these functions are given.
inline constexpr size_t kLargestOnStream = size_t{1} << 20;

using Stream = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;
Stream new_stream();

/// The time of one step, when 100 are queued before each wait, as a solver does.
double time_steps(const std::function<void()>& step);

/// A ping-pong of two ranks, with a kernel before each send. The calls take the size in bytes.
void time_messages(const char* method, void* buffer, cudaStream_t stream,
                   const std::function<void(size_t)>& send,
                   const std::function<void(size_t)>& receive);
/// `launch` starts a kernel that makes so many round trips, and adds 1 to the word before each put.
void time_puts_in_kernel(const char* method, void* word, const std::function<void(int)>& launch);
/// `sum` takes the count of floats.
void time_allreduce(const char* method, void* in, void* out,
                    const std::function<void(size_t)>& sum);

/// The main() of a program that times another library. `cases` gets the rank and the ranks.
int run_peer(int argc, char** argv, const char* name, const std::function<void(int, int)>& cases);
/// Throws unless the status is 0.
void require_success(int status, const char* call);

}  // namespace gw::tools
