#include "base/elf_object.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <fstream>

#include "base/error.hpp"
#include "base/posix.hpp"

namespace gw {
namespace {

bool is_defined_function(const ElfW(Sym) & symbol) {
  return symbol.st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol.st_info) == STT_FUNC;
}

/// Empty if the file does not hold that much.
template <class T>
std::vector<T> read_array(std::ifstream& file, size_t offset, size_t bytes) {
  const auto size = static_cast<size_t>(file.seekg(0, std::ios::end).tellg());
  if (!file || offset > size || bytes > size - offset) return {};
  std::vector<T> items(bytes / sizeof(T));
  file.seekg(static_cast<std::streamoff>(offset))
      .read(reinterpret_cast<char*>(items.data()),
            static_cast<std::streamsize>(items.size() * sizeof(T)));
  if (!file) items.clear();
  return items;
}

/// A sanitizer objects to the padding between another object's variables.
[[gnu::no_sanitize("address", "thread")]] void* read_unchecked(uintptr_t address) {
  return *reinterpret_cast<void**>(address);
}

}  // namespace

std::vector<ElfObject> ElfObject::all() {
  std::vector<ElfObject> objects;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* found) {
        static_cast<std::vector<ElfObject>*>(found)->push_back(ElfObject{*info});
        return 0;
      },
      &objects);
  return objects;
}

ElfObject::ElfObject(const dl_phdr_info& info)
    : is_program_{*info.dlpi_name == '\0'},
      path_{is_program_ ? program_invocation_name : info.dlpi_name},
      base_{info.dlpi_addr},
      headers_{info.dlpi_phdr, info.dlpi_phnum} {
  for (const ElfW(Phdr) & header : headers_) {
    const uintptr_t start = base_ + header.p_vaddr;
    if (header.p_type == PT_DYNAMIC)
      dynamic_ = {reinterpret_cast<const ElfW(Dyn)*>(start), header.p_memsz / sizeof(ElfW(Dyn))};
    if (header.p_type != PT_GNU_RELRO) continue;
    relro_begin_ = round_down(start, page_size());
    relro_end_ = round_down(start + header.p_memsz, page_size());
  }
  strings_ = table<char>(DT_STRTAB);
}

std::string_view ElfObject::file_name() const {
  return std::string_view{path_}.substr(path_.rfind('/') + 1);
}

uintptr_t ElfObject::value_of(int tag) const {
  for (const ElfW(Dyn) & entry : dynamic_) {
    if (entry.d_tag == tag) return entry.d_un.d_val;
  }
  return 0;
}

/// glibc has added the base to these addresses, except in the vDSO; other loaders have not.
template <class T>
const T* ElfObject::table(int tag) const {
  const uintptr_t value = value_of(tag);
  if (value == 0) return nullptr;
  return reinterpret_cast<const T*>(contains(pointer_to(value)) ? value : base_ + value);
}

/// Only the hash tables tell how many there are. In GNU's, an odd word ends a bucket's chain.
std::span<const ElfW(Sym)> ElfObject::symbols() const {
  const auto* first = table<ElfW(Sym)>(DT_SYMTAB);
  if (const auto* hash = table<uint32_t>(DT_HASH)) return {first, hash[1]};
  const auto* hash = table<uint32_t>(DT_GNU_HASH);
  if (hash == nullptr) return {};
  const uint32_t unhashed = hash[1];
  const uint32_t* buckets = hash + 4 + hash[2] * (sizeof(ElfW(Addr)) / sizeof(uint32_t));
  const uint32_t* chains = buckets + hash[0];
  uint32_t last = hash[0] > 0 ? *std::max_element(buckets, chains) : 0;
  if (last < unhashed) return {first, unhashed};
  while (chains[last - unhashed] % 2 == 0) ++last;
  return {first, last + 1};
}

const ElfW(Phdr) * ElfObject::segment_of(const void* address) const {
  for (const ElfW(Phdr) & header : headers_) {
    if (header.p_type == PT_LOAD && address_of(address) - base_ - header.p_vaddr < header.p_memsz)
      return &header;
  }
  return nullptr;
}

size_t ElfObject::place_among_needed(const ElfObject& other) const {
  const uintptr_t soname = other.value_of(DT_SONAME);
  for (size_t i = 0; i < dynamic_.size(); ++i) {
    if (dynamic_[i].d_tag != DT_NEEDED) continue;
    const std::string_view name = strings_ + dynamic_[i].d_un.d_val;
    if (soname != 0 ? name == other.strings_ + soname
                    : name.substr(name.rfind('/') + 1) == other.file_name())
      return i;
  }
  return kNotNeeded;
}

ElfObject::Functions ElfObject::exports(const NameFilter& wanted) const {
  Functions functions;
  for (const ElfW(Sym) & symbol : symbols()) {
    if (is_defined_function(symbol) && wanted(strings_ + symbol.st_name))
      functions.emplace(strings_ + symbol.st_name, pointer_to(base_ + symbol.st_value));
  }
  return functions;
}

bool ElfObject::imports(const NameFilter& wanted) const {
  const auto all = symbols();
  return std::any_of(all.begin(), all.end(), [&](const ElfW(Sym) & symbol) {
    return symbol.st_shndx == SHN_UNDEF && wanted(strings_ + symbol.st_name);
  });
}

std::optional<bool> ElfObject::file_defines(const NameFilter& wanted) const {
  std::ifstream file{is_program_ ? "/proc/self/exe" : path_, std::ios::binary};
  const auto header = read_array<ElfW(Ehdr)>(file, 0, sizeof(ElfW(Ehdr)));
  if (header.empty()) return std::nullopt;
  const auto sections =
      read_array<ElfW(Shdr)>(file, header[0].e_shoff, header[0].e_shnum * sizeof(ElfW(Shdr)));
  for (const ElfW(Shdr) & section : sections) {
    if (section.sh_type != SHT_SYMTAB || section.sh_link >= sections.size()) continue;
    const ElfW(Shdr)& linked = sections[section.sh_link];
    auto names = read_array<char>(file, linked.sh_offset, linked.sh_size);
    names.push_back('\0');
    for (const auto& symbol : read_array<ElfW(Sym)>(file, section.sh_offset, section.sh_size)) {
      if (is_defined_function(symbol) && symbol.st_name < names.size() &&
          wanted(&names[symbol.st_name]))
        return true;
    }
    return false;
  }
  return std::nullopt;
}

void ElfObject::rebind(const std::function<void*(std::string_view, void*)>& choose) const {
  const auto* all = table<ElfW(Sym)>(DT_SYMTAB);
  for (const auto& [tag, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    for (const ElfW(Rela) & relocation :
         std::span{table<ElfW(Rela)>(tag), value_of(size) / sizeof(ElfW(Rela))}) {
      const ElfW(Sym)& symbol = all[ELF64_R_SYM(relocation.r_info)];
      const uintptr_t slot = base_ + relocation.r_offset;
      if (symbol.st_name == 0 || slot % sizeof(void*) != 0) continue;
      if (void* function = choose(strings_ + symbol.st_name, read_unchecked(slot)))
        store(pointer_to(slot), address_of(function));
    }
  }
}

void ElfObject::redefine(std::string_view name, void* function) const {
  for (const ElfW(Sym) & symbol : symbols()) {
    if (is_defined_function(symbol) && name == strings_ + symbol.st_name)
      store(&symbol.st_value, address_of(function) - base_);
  }
}

void ElfObject::replace_pointers(const std::map<void*, void*>& replacements) const {
  for (const ElfW(Phdr) & header : headers_) {
    if (header.p_type != PT_LOAD || (header.p_flags & PF_W) == 0) continue;
    const uintptr_t start = base_ + header.p_vaddr;
    for (uintptr_t word = round_up(start, sizeof(void*));
         word + sizeof(void*) <= start + header.p_memsz; word += sizeof(void*)) {
      void* pointer = read_unchecked(word);
      if (pointer == nullptr) continue;
      if (const auto found = replacements.find(pointer); found != replacements.end())
        store(pointer_to(word), address_of(found->second));
    }
  }
}

/// The page keeps its other rights meanwhile, since it may also hold code that is running.
void ElfObject::store(const void* word, uintptr_t value) const {
  const uintptr_t address = address_of(word);
  if (address_of(read_unchecked(address)) == value) return;
  const ElfW(Word) flags = segment_of(word)->p_flags;
  const bool writable = (flags & PF_W) != 0 && (address < relro_begin_ || address >= relro_end_);
  const auto protect = [&](int more) {
    const int access = PROT_READ | ((flags & PF_X) != 0 ? PROT_EXEC : 0) | more;
    if (writable ||
        mprotect(pointer_to(round_down(address, page_size())), page_size(), access) == 0)
      return;
    throw Error{GPUWIRE_ERR_UNSUPPORTED,
                "cannot rebind the MPI calls of ",
                path_,
                " (mprotect: ",
                errno_text(errno),
                "). Allow mprotect for this program, or run it without profilers and Fortran."};
  };
  protect(PROT_WRITE);
  *reinterpret_cast<uintptr_t*>(address) = value;
  protect(0);
}

}  // namespace gw
