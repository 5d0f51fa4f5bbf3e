// What a transport that lacks an operation says.
#include "transport/endpoint.hpp"

namespace gw {
namespace {

[[noreturn]] void refuse(const char* what) {
  throw Error{GPUWIRE_ERR_UNSUPPORTED, "this transport has no ", what, "."};
}

}  // namespace

void Endpoint::put_signal(const Local&, const Remote&, const SignalWord&, Completion&) {
  refuse("signal words");
}
void Endpoint::get(const Local&, const Remote&, Completion&) { refuse("get"); }
void Endpoint::atomic(const AtomicOp&, const Remote&, Completion&) { refuse("atomics"); }
void Endpoint::flush(Completion&) { refuse("flush"); }
std::unique_ptr<RemoteKey> Transport::unpack(Bytes) { refuse("keys"); }
void Transport::loopback_write(const Local&, const Local&, Completion&) { refuse("loopback"); }

}  // namespace gw
