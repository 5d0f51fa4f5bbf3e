#include "base/posix.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.hpp"
#include "base/log.hpp"

namespace gw {
namespace {

Owned map(size_t size, int flags, int fd) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (data == MAP_FAILED) {
    throw Error{GPUWIRE_ERR_NO_MEMORY, "cannot map ", size_text(size),
                " of host memory: ", errno_text(errno)};
  }
  return {static_cast<std::byte*>(data), [size](std::byte* start) {
            if (munmap(start, size) != 0) log(LogLevel::warn, "munmap: ", errno_text(errno));
          }};
}

uint64_t inode_of(const FileDescriptor& file) {
  struct stat facts {};
  return fstat(file.get(), &facts) == 0 ? facts.st_ino : 0;
}

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (fd_ >= 0 && close(fd_) != 0) log(LogLevel::warn, "close: ", errno_text(errno));
}

size_t page_size() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

Owned map_pages(size_t size) { return map(size, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1); }

bool is_mapped(Range range) {
  const Range pages = range.widened_to(page_size());
  return msync(pages.data, pages.size, MS_ASYNC) == 0 || errno != ENOMEM;
}

std::string locked_memory_hint() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return {};
  return cat(" Locked memory is capped at ", size_text(limit.rlim_cur),
             "; set 'ulimit -l unlimited' on every node.");
}

SharedSegment::SharedSegment(size_t size) : file_{memfd_create("gpuwire", MFD_CLOEXEC)} {
  if (file_.get() < 0 || fchmod(file_.get(), S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(file_.get(), static_cast<off_t>(size)) != 0) {
    throw Error{GPUWIRE_ERR_NO_MEMORY, "cannot create ", size_text(size),
                " of shared memory: ", errno_text(errno)};
  }
  name_ = {getpid(), file_.get(), inode_of(file_), size};
  mapping_ = map(size, MAP_SHARED, file_.get());
}

Owned SharedSegment::attach(const SegmentName& name) {
  const std::string path = cat("/proc/", name.process, "/fd/", name.fd);
  // In another PID namespace the same path is a stranger's file: look before opening it.
  struct stat facts {};
  if (stat(path.c_str(), &facts) == 0 && facts.st_ino == name.inode) {
    const FileDescriptor file{open(path.c_str(), O_RDWR | O_CLOEXEC)};
    if (file.get() >= 0) return map(name.size, MAP_SHARED, file.get());
  }
  throw Error{GPUWIRE_ERR_UNSUPPORTED, "cannot open the peer's shared memory at ", path,
              ". Run the ranks of a node as one user and in one PID namespace."};
}

}  // namespace gw
