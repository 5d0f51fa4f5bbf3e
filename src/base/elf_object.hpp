// The dynamic symbols and relocations of the objects that the loader has mapped.
#pragma once

#include <link.h>

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace gw {

/// A view of the program or of a shared library, which must stay loaded.
class ElfObject {
 public:
  using Functions = std::map<std::string_view, void*>;
  using NameFilter = std::function<bool(std::string_view name)>;

  /// In the order of loading, which is the order in which the loader looks for a symbol.
  static std::vector<ElfObject> all();

  const std::string& path() const { return path_; }
  std::string_view file_name() const;
  bool is_program() const { return is_program_; }
  bool contains(const void* address) const { return segment_of(address) != nullptr; }
  /// Where this object's DT_NEEDED entries name the other. kNotNeeded if they do not.
  size_t place_among_needed(const ElfObject& other) const;
  bool needs(const ElfObject& other) const { return place_among_needed(other) != kNotNeeded; }
  static constexpr size_t kNotNeeded = SIZE_MAX;

  Functions exports(const NameFilter& wanted) const;
  bool imports(const NameFilter& wanted) const;
  /// Reads the file's full symbol table, which has hidden functions too. Empty if it is stripped.
  std::optional<bool> file_defines(const NameFilter& wanted) const;

  /// Points each relocation at what `choose` returns for its symbol and its present value, unless
  /// that is null. It does not matter whether the loader has bound the relocation yet.
  void rebind(const std::function<void*(std::string_view name, void* bound)>& choose) const;
  /// Makes the loader's future lookups of an exported name give `function`.
  void redefine(std::string_view name, void* function) const;
  /// Replaces, in the object's variables, each pointer that is a key by its value.
  void replace_pointers(const std::map<void*, void*>& replacements) const;

 private:
  explicit ElfObject(const dl_phdr_info& info);

  uintptr_t value_of(int tag) const;
  template <class T>
  const T* table(int tag) const;
  std::span<const ElfW(Sym)> symbols() const;
  const ElfW(Phdr) * segment_of(const void* address) const;
  void store(const void* word, uintptr_t value) const;

  bool is_program_;
  std::string path_;
  uintptr_t base_;
  std::span<const ElfW(Phdr)> headers_;
  std::span<const ElfW(Dyn)> dynamic_;
  const char* strings_ = nullptr;
  uintptr_t relro_begin_ = 0;
  uintptr_t relro_end_ = 0;
};

}  // namespace gw
