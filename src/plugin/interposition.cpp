#include "plugin/interposition.hpp"

#include <dlfcn.h>
#include <mpi.h>
#include <strings.h>

#include <algorithm>
#include <cstdio>

#include "base/elf_object.hpp"
#include "base/error.hpp"

namespace gw::plugin {
namespace {

#ifdef OPEN_MPI
constexpr std::string_view kBuiltFor = "Open MPI";
#else
constexpr std::string_view kBuiltFor = "MPICH";
#endif

using Functions = ElfObject::Functions;

bool is_pmpi_name(std::string_view name) { return name.starts_with("PMPI"); }
bool is_mpi_name(std::string_view name) { return name.starts_with("MPI") || is_pmpi_name(name); }
bool is_dlsym(std::string_view name) { return name == "dlsym"; }
std::string_view without_p(std::string_view name) {
  return name.substr(is_pmpi_name(name) ? 1 : 0);
}

/// The MPI would wait for ever for a request that the plugin has made.
bool takes_a_request(std::string_view name) {
  return name.starts_with("PMPI_Wait") || name.starts_with("PMPI_Test") ||
         name.starts_with("PMPI_Start") || name.starts_with("PMPI_Request_") ||
         name == "PMPI_Cancel";
}

void* function_named(const Functions& functions, std::string_view name) {
  const auto found = functions.find(name);
  return found != functions.end() ? found->second : nullptr;
}

bool is_fortran_binding(const ElfObject& object) {
  const std::string_view name = object.file_name();
  return name.starts_with("libmpi") &&
         (name.find("mpifh") != name.npos || name.find("usempi") != name.npos ||
          name.find("fort") != name.npos);
}

/// Tools have names like libmpiP.so, and some define PMPI_Init.
bool is_an_mpi(const ElfObject& object) {
  const auto only_in_an_mpi = [](std::string_view name) {
    return name == "PMPI_Get_library_version";
  };
  return object.file_name().starts_with("libmpi") && !object.exports(only_in_an_mpi).empty();
}

/// Open MPI's components call PMPI on requests of their own, perhaps from under the plugin's lock.
bool is_mpi_component(const ElfObject& object) {
  return object.file_name().starts_with("mca_") || object.file_name().starts_with("libmca_");
}

struct Tool {
  const ElfObject* object;
  /// Its MPI_* and PMPI_* that the loader finds before the MPI's.
  Functions exported;
};

/// The loaded objects by their roles. Pointers to them compare in the order of symbol lookup.
class LinkMap {
 public:
  LinkMap();
  LinkMap(const LinkMap&) = delete;
  LinkMap& operator=(const LinkMap&) = delete;

  bool plugin_precedes_mpi() const { return mpi_ == nullptr || plugin_ < mpi_; }
  void require_one_mpi() const;
  void require_no_displaced_tool() const;

  /// Sends to the plugin all PMPI calls of tools and Fortran bindings, and anybody's calls on
  /// requests. Sends ours to the MPI.
  void bind_pmpi_calls() const;
  /// For the tools that follow the plugin, whose constructors have run before ours.
  void put_tools_first() const;
  void* lookup(void* handle, const char* name, const void* caller) const;

 private:
  bool is_gpuwire(const ElfObject& object) const {
    return &object == plugin_ || object.file_name().starts_with("libgpuwire.so");
  }
  bool is_below_us(const ElfObject& object) const {
    return is_gpuwire(object) || &object == mpi_ || is_an_mpi(object) || is_mpi_component(object);
  }
  bool names_a_wrapper(std::string_view name) const;
  bool is_tool(const ElfObject& object) const;
  bool is_displaced(const ElfObject& tool) const;
  /// The definition in the first tool that follows `after`, or in the first of all.
  void* in_tools(std::string_view name, const ElfObject* after = nullptr) const;

  std::vector<ElfObject> objects_ = ElfObject::all();
  const ElfObject* plugin_ = nullptr;
  const ElfObject* mpi_ = nullptr;  ///< Null if the MPI is not a shared library.
  Functions of_mpi_;
  Functions wrappers_;
  std::vector<Tool> tools_;
};

/// Never destroyed, since a tool may call dlsym while the process exits.
const LinkMap* at_load = nullptr;

LinkMap::LinkMap() {
  plugin_ = &*std::find_if(objects_.begin(), objects_.end(),
                           [](const ElfObject& object) { return object.contains(&at_load); });
  // put_tools_first changes the plugin's symbol table.
  wrappers_ = at_load != nullptr ? at_load->wrappers_ : plugin_->exports(is_mpi_name);
  for (const ElfObject& object : objects_) {
    if (!plugin_->needs(object)) continue;
    Functions functions = object.exports(is_mpi_name);
    if (!functions.contains("PMPI_Init")) continue;
    mpi_ = &object;
    of_mpi_ = std::move(functions);
    break;
  }
  if (mpi_ == nullptr || !plugin_precedes_mpi()) return;
  for (const ElfObject& object : objects_) {
    if (!is_below_us(object) && !is_fortran_binding(object) && is_tool(object))
      tools_.push_back({&object, &object < mpi_ ? object.exports(is_mpi_name) : Functions{}});
  }
}

/// As in MPI_Send, in mpi_send_ and mpi_send_f08_ for Fortran, and in __wrap_MPI_Send.
bool LinkMap::names_a_wrapper(std::string_view name) const {
  if (name.starts_with("__wrap_")) name.remove_prefix(std::string_view{"__wrap_"}.size());
  if (name.starts_with("MPI")) return of_mpi_.contains(name);
  if (!name.starts_with("mpi_") || !name.ends_with('_')) return false;
  name = name.substr(0, std::min(name.find("_f08"), name.find_last_not_of('_') + 1));
  return std::any_of(of_mpi_.begin(), of_mpi_.end(), [&](const auto& function) {
    return function.first.size() == name.size() &&
           strncasecmp(function.first.data(), name.data(), name.size()) == 0;
  });
}

/// A tool's wrappers may be hidden, or may leave the PMPI calls to another library of the tool.
bool LinkMap::is_tool(const ElfObject& object) const {
  const auto wrapper = [this](std::string_view name) { return names_a_wrapper(name); };
  if (!object.exports(wrapper).empty()) return true;
  const auto passes_us_by = [this](std::string_view name) {
    return is_pmpi_name(name) && wrappers_.contains(without_p(name));
  };
  const auto uses_it = [&](const Tool& tool) { return tool.object->needs(object); };
  if (!object.imports(passes_us_by)) return false;
  if (std::any_of(tools_.begin(), tools_.end(), uses_it)) return true;
  if (const std::optional<bool> defines = object.file_defines(wrapper)) return *defines;
  // All that shows of a hidden wrapper in a stripped file is PMPI_Send without MPI_Send.
  return object.imports([&](std::string_view name) {
    return passes_us_by(name) &&
           !object.imports([&](std::string_view other) { return other == without_p(name); });
  });
}

void* LinkMap::in_tools(std::string_view name, const ElfObject* after) const {
  for (const Tool& tool : tools_) {
    if (after != nullptr && tool.object <= after) continue;
    if (void* function = function_named(tool.exported, name)) return function;
  }
  return nullptr;
}

/// Handles differ between MPIs, so the first real call would crash. The plugin brings its own MPI
/// along, so a program of another has two.
void LinkMap::require_one_mpi() const {
  for (const ElfObject& object : objects_) {
    if (mpi_ == nullptr || &object == mpi_ || !is_an_mpi(object)) continue;
    throw Error{GPUWIRE_ERR_UNSUPPORTED,
                cat("this plugin was built for ", kBuiltFor,
                    ", but the program uses another MPI (both ", mpi_->path(), " and ",
                    object.path(), " are loaded). Build gpuwire with the program's mpicc.")};
  }
}

/// Whether the tool would precede the MPI, had the plugin not loaded the MPI early.
bool LinkMap::is_displaced(const ElfObject& tool) const {
  for (const ElfObject& object : objects_) {
    if (is_gpuwire(object)) continue;
    if (&object == &tool || object.place_among_needed(tool) < object.place_among_needed(*mpi_))
      return true;
    if (object.needs(*mpi_)) break;
  }
  return false;
}

void LinkMap::require_no_displaced_tool() const {
  const auto wrapped = [this](std::string_view name) { return wrappers_.contains(name); };
  for (const Tool& tool : tools_) {
    const ElfObject& object = *tool.object;
    if (&object < mpi_ || object.exports(wrapped).empty() || !is_displaced(object)) continue;
    if (!object.imports(is_pmpi_name) && !object.imports(is_dlsym)) continue;  // A serial stub.
    throw Error{GPUWIRE_ERR_UNSUPPORTED, object.path(),
                " wraps MPI calls but would see none, because the plugin has loaded the MPI "
                "before it. Add it to LD_PRELOAD."};
  }
}

void LinkMap::bind_pmpi_calls() const {
  // A tool that defines PMPI_Send takes these calls as it does without us, and then uses dlsym.
  const auto to_plugin = [this](std::string_view name, void*) -> void* {
    if (!is_pmpi_name(name) || in_tools(name) != nullptr) return nullptr;
    return function_named(wrappers_, without_p(name));
  };
  for (const ElfObject& object : objects_) {
    if (is_fortran_binding(object)) {
      object.rebind(to_plugin);
    } else if (!is_below_us(object) && object.imports(takes_a_request)) {
      object.rebind([&](std::string_view name, void* bound) {
        return takes_a_request(name) ? to_plugin(name, bound) : nullptr;
      });
    }
  }
  for (const Tool& tool : tools_) {
    const bool uses_dlsym = tool.object->imports(is_dlsym);
    tool.object->rebind([&](std::string_view name, void* bound) {
      return uses_dlsym && is_dlsym(name) ? reinterpret_cast<void*>(dlsym_for_tools)
                                          : to_plugin(name, bound);
    });
  }
  // Calls from below a tool must not come back up to it. They would through its own PMPI_Send, or
  // through the PLT entry that stands for PMPI_Send if the program is not position-independent.
  const auto to_mpi = [this](std::string_view name, void* bound) -> void* {
    if (!is_pmpi_name(name)) return nullptr;
    const ElfObject& program = objects_.front();
    const bool is_plt_entry = program.contains(bound) &&
                              program.imports([&](std::string_view own) { return own == name; });
    return in_tools(name) != nullptr || is_plt_entry ? function_named(of_mpi_, name) : nullptr;
  };
  for (const ElfObject& object : objects_) {
    if (is_below_us(object)) object.rebind(to_mpi);
  }
}

void LinkMap::put_tools_first() const {
  std::map<void*, void*> wrapper_of;
  Functions of_tools;
  for (const auto& [name, wrapper] : wrappers_) {
    if (void* function = function_named(of_mpi_, name)) wrapper_of[function] = wrapper;
    if (void* function = function_named(of_mpi_, std::string{'P'}.append(name)))
      wrapper_of[function] = wrapper;
    if (void* function = in_tools(name, plugin_)) of_tools[name] = function;
  }
  // A constructor may have kept what the loader's dlsym gave it.
  for (const Tool& tool : tools_) {
    if (!tool.object->is_program() && tool.object->imports(is_dlsym))
      tool.object->replace_pointers(wrapper_of);
  }
  if (of_tools.empty()) return;
  // The symbol table serves lazy binding and later libraries; the relocations are those bound now.
  for (const auto& [name, function] : of_tools) plugin_->redefine(name, function);
  for (const ElfObject& object : objects_) {
    object.rebind([&](std::string_view name, void* bound) {
      return plugin_->contains(bound) && name.starts_with("MPI") ? function_named(of_tools, name)
                                                                 : nullptr;
    });
  }
}

void* LinkMap::lookup(void* handle, const char* name, const void* caller) const {
  void* wrapper = function_named(wrappers_, without_p(name));
  if (wrapper == nullptr) return nullptr;
  if (handle != RTLD_NEXT)
    return dlsym(handle, name) == function_named(of_mpi_, name) ? wrapper : nullptr;
  for (const Tool& tool : tools_) {
    if (tool.exported.empty() || !tool.object->contains(caller)) continue;
    if (void* next = in_tools(name, tool.object)) return next;
  }
  return wrapper;
}

}  // namespace

void interpose_at_load() {
  at_load = new LinkMap;
  if (!at_load->plugin_precedes_mpi()) {
    std::fputs(
        "gpuwire: warning: the plugin comes after the MPI library, so it has no effect. Link it "
        "first, or start the program with gpuwire-run.\n",
        stderr);
  }
  at_load->put_tools_first();
  at_load->bind_pmpi_calls();
}

void interpose_at_init() {
  const LinkMap now;
  now.require_one_mpi();
  now.require_no_displaced_tool();
  now.bind_pmpi_calls();
}

// Inlined, its variables could keep dlsym_for_tools from ending in a jump.
[[gnu::noinline]] void* lookup_for_tool(void* handle, const char* name, const void* caller) {
  return at_load != nullptr && is_mpi_name(name) ? at_load->lookup(handle, name, caller) : nullptr;
}

}  // namespace gw::plugin
